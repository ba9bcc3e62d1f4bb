// The FFI handler of top_k_mask.
#pragma once

#include "arch/ffi.h"
#include "common/mask_ffi.h"
#include "ops/mask/mask.h"

namespace jax_topk {

inline ffi::Error run_top_k_mask(cudaStream_t handle, const MaskProblem& problem) {
  return on_device(handle, launch_top_k_mask, problem);
}

JAX_TOPK_HANDLER(kTopKMask, (decode_mask<cudaStream_t, run_top_k_mask>), JAX_TOPK_MASK_ATTRIBUTES);

}  // namespace jax_topk
