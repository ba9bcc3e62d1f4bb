// The FFI handler of top_k.
#pragma once

#include "arch/ffi.h"
#include "common/top_k_ffi.h"
#include "ops/top_k/top_k.h"

namespace jax_topk {

inline ffi::Error run_top_k(cudaStream_t handle, const TopKProblem& problem, int32_t family) {
  return on_device(handle, launch_top_k, problem, static_cast<KernelFamily>(family));
}

JAX_TOPK_HANDLER(kTopK, (decode_top_k<cudaStream_t, run_top_k>), JAX_TOPK_TOP_K_ATTRIBUTES);

}  // namespace jax_topk
