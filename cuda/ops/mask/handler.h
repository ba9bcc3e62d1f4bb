// The FFI handler of top_k_mask.
#pragma once

#include "arch/ffi.h"
#include "common/top_k_ffi.h"
#include "ops/mask/mask.h"

namespace jax_topk {

// `ks` and the bounds are int32 [*batch], as in top_k. All rows may share one k.
inline ffi::Error run_top_k_mask(cudaStream_t handle, ffi::AnyBuffer operand,
                                 ffi::Buffer<ffi::S32> ks, ffi::RemainingArgs bounds,
                                 ffi::ResultBuffer<ffi::PRED> mask, bool largest, bool has_starts,
                                 bool has_lengths) {
  if (operand.element_count() == 0 || mask->element_count() == 0) return ffi::Error::Success();
  auto input = rows_of(operand, *mask, element_type_of(operand.element_type()), largest);
  const bool shares_k = ks.element_count() == 1;
  if (!input || input->rows > INT32_MAX ||
      !decode_windows(bounds, has_starts, has_lengths, *input) ||
      !(shares_k || static_cast<int64_t>(ks.element_count()) == input->rows) ||
      last_dimension(*mask) != input->n) {
    return mismatch("top_k_mask");
  }
  const MaskProblem problem{*input, ks.typed_data(), static_cast<uint8_t*>(mask->untyped_data()),
                            shares_k};
  return on_device(handle, launch_top_k_mask, problem);
}

JAX_TOPK_HANDLER(kTopKMask, run_top_k_mask, "largest", "has_starts", "has_lengths");

}  // namespace jax_topk
