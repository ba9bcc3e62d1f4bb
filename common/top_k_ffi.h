// The FFI signature of top-k, the same on every platform. Saved programs name it, so it is fixed:
//
//   operands    operand [*batch, n], then starts and lengths, int32 [*batch], each if flagged
//   results     values [*batch, k], indices int32 [*batch, k], workspace uint8 [*batch, bytes]
//   attributes  largest, sorted, has_starts, has_lengths (bool); family (int32)
//
// The operand's batch may be smaller than the others', as `shared_rows_of` says.
#pragma once

#include "common/ffi_types.h"

namespace jax_topk {

#define JAX_TOPK_TOP_K_ATTRIBUTES "largest", "sorted", "has_starts", "has_lengths", "family"

// Sets the problem's starts and lengths. False unless each holds one int32 for each row.
inline bool decode_windows(ffi::RemainingArgs bounds, bool has_starts, bool has_lengths,
                           TopKProblem& problem) {
  if (bounds.size() != size_t{has_starts} + has_lengths) return false;
  for (size_t i = 0; i < bounds.size(); ++i) {
    auto buffer = bounds.get<ffi::Buffer<ffi::S32>>(i);
    if (!buffer.has_value() || static_cast<int64_t>(buffer->element_count()) != problem.rows)
      return false;
    (has_starts && i == 0 ? problem.starts : problem.lengths) = buffer->typed_data();
  }
  return true;
}

// Calls `run(context, problem, family)` unless there is nothing to do.
template <typename Context, ffi::Error (*run)(Context, const TopKProblem&, int32_t)>
ffi::Error decode_top_k(Context context, ffi::AnyBuffer operand, ffi::RemainingArgs bounds,
                        ffi::Result<ffi::AnyBuffer> values, ffi::ResultBuffer<ffi::S32> indices,
                        ffi::ResultBuffer<ffi::U8> workspace, bool largest, bool sorted,
                        bool has_starts, bool has_lengths, int32_t family) {
  if (indices->element_count() == 0) return ffi::Error::Success();
  const auto type = element_type_of(operand.element_type());
  if (!type || values->element_type() != operand.element_type()) {
    return ffi::Error::InvalidArgument("top_k: no kernel for the operand's type");
  }
  auto problem = rows_of(operand, *indices, type, largest);
  const int64_t k = last_dimension(*indices);
  if (!problem || k > problem->n || values->element_count() != indices->element_count())
    return mismatch("top_k");
  problem->k = k, problem->sorted = sorted, problem->ragged = has_starts || has_lengths;
  problem->workspace_bytes = workspace->element_count() / problem->rows / 16 * 16;
  problem->values = values->untyped_data(), problem->indices = indices->typed_data();
  problem->workspace = workspace->typed_data();
  if (!decode_windows(bounds, has_starts, has_lengths, *problem)) {
    return ffi::Error::InvalidArgument("top_k: starts and lengths need one int32 for each row");
  }
  return run(context, *problem, family);
}

}  // namespace jax_topk
