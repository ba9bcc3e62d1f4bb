// Pieces that a whole block runs together. Those that take scratch have one barrier, and another
// must come before the scratch is used again.
#pragma once

#include "collectives/warp.cuh"

namespace jax_topk {

// `count` is a multiple of 4, and `words` is aligned to match.
JAX_TOPK_DEVICE void clear_words(uint32_t* words, uint32_t count) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count / 4; i += blockDim.x) {
    reinterpret_cast<uint4*>(words)[i] = uint4{};
  }
}

// Calls `visit(slot, bits, offset)` for the entries at `count` offsets, several loads at a time.
template <typename Bits, typename Visit>
JAX_TOPK_DEVICE void gather_entries(const Bits* entries, const uint16_t* offsets, uint32_t count,
                                    Visit visit) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    uint32_t offset[kInFlight], bits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      offset[i] = offsets[lesser(first + i * blockDim.x, count - 1)];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      bits[i] = first + i * blockDim.x < count ? __ldg(entries + offset[i]) : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * blockDim.x < count) visit(first + i * blockDim.x, bits[i], offset[i]);
    }
  }
}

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
