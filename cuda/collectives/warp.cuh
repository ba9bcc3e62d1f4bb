// What a whole warp does together. CUB is not used in this folder: its block-wide pieces need the
// block's size at compile time, and none of it runs in the tests' emulator.
#pragma once

#include "arch/instructions.cuh"

namespace jax_topk {

constexpr uint32_t kAllLanes = ~0u;

JAX_TOPK_DEVICE uint32_t lane_id() { return threadIdx.x % 32; }
JAX_TOPK_DEVICE uint32_t warp_id() { return threadIdx.x / 32; }
JAX_TOPK_DEVICE uint32_t warp_count() { return blockDim.x / 32; }

JAX_TOPK_DEVICE uint32_t warp_max(uint32_t value) { return ~warp_min(~value); }

// In three parts, so that no part's sum overflows.
JAX_TOPK_DEVICE uint64_t warp_wide_sum(uint64_t value) {
  uint64_t sum = 0;
#pragma unroll
  for (int shift = 0; shift < 64; shift += 22) {
    sum += uint64_t{warp_sum(static_cast<uint32_t>(value >> shift) & 0x3FFFFF)} << shift;
  }
  return sum;
}

template <typename Sum>
JAX_TOPK_DEVICE Sum warp_inclusive_sum(Sum value) {
#pragma unroll
  for (uint32_t step = 1; step < 32; step *= 2) {
    const Sum earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane_id() >= step) value += earlier;
  }
  return value;
}

template <typename Sum>
struct PrefixSumOf {
  Sum before, total;
};
using PrefixSum = PrefixSumOf<uint32_t>;

// Within each aligned group of `lanes` lanes, a power of two.
JAX_TOPK_DEVICE PrefixSum group_prefix_sum(uint32_t value, uint32_t lanes) {
  PrefixSum sum{0, value};
  for (uint32_t step = 1; step < lanes; step *= 2) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, sum.total, step);
    if (lane_id() & step) sum.before += other;
    sum.total += other;
  }
  return sum;
}

// Takes `count` slots for each lane from `counter` with one atomic, and returns the lane's first.
JAX_TOPK_DEVICE uint32_t warp_reserve(uint32_t* counter, uint32_t count) {
  const uint32_t through = warp_inclusive_sum(count);
  uint32_t first = 0;
  if (lane_id() == 31) first = atomicAdd(counter, through);
  return __shfl_sync(kAllLanes, first, 31) + through - count;
}

// Clears the lowest set bit and returns its place.
JAX_TOPK_DEVICE uint32_t pop_lowest_bit(uint32_t& bits) {
  const uint32_t place = __ffs(bits) - 1;
  bits &= bits - 1;
  return place;
}

}  // namespace jax_topk
