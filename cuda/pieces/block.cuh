// Pieces that a whole block runs together. Each has one barrier, and another barrier must come
// before its scratch is used again.
#pragma once

#include "pieces/warp.cuh"

namespace jax_topk {

JAX_TOPK_DEVICE PrefixSum block_prefix_sum(uint32_t value, uint32_t (&scratch)[32]) {
  const uint32_t through = warp_inclusive_sum(value);
  if (lane_id() == 31) scratch[warp_id()] = through;
  __syncthreads();
  const uint32_t of_warp = lane_id() < warp_count() ? scratch[lane_id()] : 0;
  return {warp_sum(lane_id() < warp_id() ? of_warp : 0) + through - value, warp_sum(of_warp)};
}

// The least and the most of some values.
struct Extent {
  uint32_t least = ~0u;
  uint32_t most = 0;

  JAX_TOPK_DEVICE void include(uint32_t value) {
    least = lesser(least, value);
    most = greater(most, value);
  }
};

template <int kCount>
JAX_TOPK_DEVICE void block_extents(Extent (&extents)[kCount], uint2 (&scratch)[2][32]) {
  static_assert(kCount <= 2);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint2 of_warp{warp_min(extents[i].least), warp_max(extents[i].most)};
    if (lane_id() == 0) scratch[i][warp_id()] = of_warp;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint2 of_warp = scratch[i][lesser(lane_id(), warp_count() - 1)];
    extents[i] = {warp_min(of_warp.x), warp_max(of_warp.y)};
  }
}

}  // namespace jax_topk
