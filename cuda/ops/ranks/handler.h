// The FFI handler of max_over_ranks.
#pragma once

#include "arch/ffi.h"
#include "common/ranks_ffi.h"
#include "ops/ranks/ranks.h"

namespace jax_topk {

inline ffi::Error run_max_over_ranks(cudaStream_t handle, const RanksProblem& problem) {
  return on_device(handle, launch_max_over_ranks, problem);
}

JAX_TOPK_HANDLER(kMaxOverRanks, (decode_ranks<cudaStream_t, run_max_over_ranks>), "axis");

}  // namespace jax_topk
