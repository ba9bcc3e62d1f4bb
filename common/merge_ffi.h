// The FFI signature of merge_top_k, the same on every platform. Saved programs name it, so it is
// fixed:
//
//   operands    values and int32 indices [*batch, width] of one selection, then of the other
//   results     values [*batch, k], indices int32 [*batch, k], workspace uint8 [*batch, bytes]
//   attributes  largest (bool)
#pragma once

#include "common/ffi_types.h"
#include "common/merge_problem.h"

namespace jax_topk {

// Calls `run(context, problem)` unless there is nothing to do.
template <typename Context, ffi::Error (*run)(Context, const MergeProblem&)>
ffi::Error decode_merge(Context context, ffi::AnyBuffer a_values, ffi::Buffer<ffi::S32> a_indices,
                        ffi::AnyBuffer b_values, ffi::Buffer<ffi::S32> b_indices,
                        ffi::Result<ffi::AnyBuffer> values, ffi::ResultBuffer<ffi::S32> indices,
                        ffi::ResultBuffer<ffi::U8> workspace, bool largest) {
  if (indices->element_count() == 0) return ffi::Error::Success();
  const auto type = element_type_of(values->element_type());
  const int64_t k = last_dimension(*indices), rows = indices->element_count() / k;
  const auto is_pair = [&](const ffi::AnyBuffer& own, const ffi::Buffer<ffi::S32>& numbers) {
    return own.element_type() == values->element_type() &&
           own.element_count() == numbers.element_count() &&
           static_cast<int64_t>(own.element_count()) == rows * last_dimension(numbers);
  };
  const int64_t n = last_dimension(a_indices) + last_dimension(b_indices);
  const int64_t workspace_items = workspace->element_count() / rows / sizeof(KeyIndex);
  if (!type || !is_pair(a_values, a_indices) || !is_pair(b_values, b_indices) ||
      !is_pair(*values, *indices) || n < 1 || n > kMaxMergedEntries || rows > INT32_MAX ||
      workspace_items < merge_workspace_items(n)) {
    return mismatch("merge_top_k");
  }
  const auto selection = [](const ffi::AnyBuffer& own, const ffi::Buffer<ffi::S32>& numbers) {
    return Selection{own.untyped_data(), numbers.typed_data(), int32_t(last_dimension(numbers))};
  };
  TopKProblem result{{rows, int32_t(n), int32_t(k), bytes_of(*type)}, make_codec(*type, largest)};
  result.values = values->untyped_data(), result.indices = indices->typed_data();
  result.workspace = workspace->typed_data();
  result.workspace_bytes = workspace_items * sizeof(KeyIndex);
  return run(context, {result, selection(a_values, a_indices), selection(b_values, b_indices)});
}

}  // namespace jax_topk
