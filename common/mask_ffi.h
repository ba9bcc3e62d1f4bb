// The FFI signature of top_k_mask, the same on every platform. Saved programs name it, so it is
// fixed:
//
//   operands    operand [*batch, n], ks int32 [*batch] or one for all, then the bounds, as in top_k
//   results     mask bool [*batch, n]
//   attributes  largest, has_starts, has_lengths (bool)
#pragma once

#include "common/mask_problem.h"
#include "common/top_k_ffi.h"

namespace jax_topk {

#define JAX_TOPK_MASK_ATTRIBUTES "largest", "has_starts", "has_lengths"

// Calls `run(context, problem)` unless there is nothing to do.
template <typename Context, ffi::Error (*run)(Context, const MaskProblem&)>
ffi::Error decode_mask(Context context, ffi::AnyBuffer operand, ffi::Buffer<ffi::S32> ks,
                       ffi::RemainingArgs bounds, ffi::ResultBuffer<ffi::PRED> mask, bool largest,
                       bool has_starts, bool has_lengths) {
  if (operand.element_count() == 0 || mask->element_count() == 0) return ffi::Error::Success();
  auto input = rows_of(operand, *mask, element_type_of(operand.element_type()), largest);
  const bool shares_k = ks.element_count() == 1;
  if (!input || input->rows > INT32_MAX ||
      !decode_windows(bounds, has_starts, has_lengths, *input) ||
      !(shares_k || static_cast<int64_t>(ks.element_count()) == input->rows) ||
      last_dimension(*mask) != input->n) {
    return mismatch("top_k_mask");
  }
  return run(context,
             {*input, ks.typed_data(), static_cast<uint8_t*>(mask->untyped_data()), shares_k});
}

}  // namespace jax_topk
