// How the short-row kernels share rows out: a group of neighbouring lanes for each.
#pragma once

#include "collectives/warp.cuh"
#include "ops/top_k/top_k.h"

namespace jax_topk {

struct LaneGroup {
  int lanes;
  int member;        // This lane's place in the group.
  int row_in_block;  // Counts groups.
  int64_t row;       // May lie past the last row: such a group only keeps its warp company.

  JAX_TOPK_DEVICE explicit LaneGroup(int row_lanes) : lanes(row_lanes) {
    const int shift = __ffs(row_lanes) - 1;
    member = threadIdx.x & (row_lanes - 1);
    row_in_block = threadIdx.x >> shift;
    row = int64_t{blockIdx.x} * (kBitonicThreads >> shift) + row_in_block;
  }

  template <typename T, typename Combine>
  JAX_TOPK_DEVICE T reduce(T value, Combine combine) const {
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
  }

  JAX_TOPK_DEVICE Window window(const TopKProblem& problem) const {
    return row < problem.rows ? problem.window(row) : Window{0, 0};
  }
};

inline LaunchShape lane_group_launch(int64_t rows, int row_lanes, int shared_bytes_per_row) {
  const int rows_per_block = kBitonicThreads / row_lanes;
  return {dim3(static_cast<unsigned>(ceil_div<int64_t>(rows, rows_per_block))), kBitonicThreads,
          rows_per_block * shared_bytes_per_row};
}

}  // namespace jax_topk
