// The FFI handler of merge_top_k.
#pragma once

#include "arch/ffi.h"
#include "common/merge_ffi.h"
#include "ops/merge/merge.h"

namespace jax_topk {

inline ffi::Error run_merge(cudaStream_t handle, const MergeProblem& problem) {
  return on_device(handle, launch_merge, problem);
}

JAX_TOPK_HANDLER(kMerge, (decode_merge<cudaStream_t, run_merge>), "largest");

}  // namespace jax_topk
