// How the short-row kernels share rows out: a group of neighbouring lanes for each.
#pragma once

#include "arch/shared_memory.cuh"
#include "arch/stream.h"
#include "collectives/warp.cuh"
#include "common/top_k_problem.h"

namespace jax_topk {

constexpr int kLaneGroupThreads = 128;  // In a block.

struct LaneGroup {
  int lanes;
  int member;        // This lane's place in the group.
  int row_in_block;  // Counts groups.
  int64_t row;       // May lie past the last row: shuffles need the whole warp.

  JAX_TOPK_DEVICE explicit LaneGroup(int row_lanes) : lanes(row_lanes) {
    const int shift = __ffs(row_lanes) - 1;
    member = threadIdx.x & (row_lanes - 1);
    row_in_block = threadIdx.x >> shift;
    row = int64_t{blockIdx.x} * (kLaneGroupThreads >> shift) + row_in_block;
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

// Each row gets `length` objects of type T in shared memory.
template <typename T = char>
LaunchShape lane_group_launch(int64_t rows, int row_lanes, int length = 0) {
  const int block_rows = kLaneGroupThreads / row_lanes;
  return {static_cast<unsigned>(ceil_div<int64_t>(rows, block_rows)), kLaneGroupThreads,
          block_rows * length * int{sizeof(T)}};
}

}  // namespace jax_topk
