// What a whole block does together. A function that takes storage has one barrier, and another must
// come before that storage is used again.
#pragma once

#include "arch/shared_memory.cuh"
#include "collectives/warp.cuh"

namespace jax_topk {

// Zeroes `count` objects, which must fill whole, aligned vectors.
template <typename T>
JAX_TOPK_DEVICE void clear(T* objects, uint32_t count = 1) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count * uint32_t{sizeof(T)} / kVectorBytes; i += blockDim.x) {
    reinterpret_cast<uint4*>(objects)[i] = uint4{};
  }
}

// Sets each of `count` objects to `load(i)`, several loads at a time. A thread takes those that a
// loop over the block would give it.
template <int kInFlight = 4, typename T, typename Load>
JAX_TOPK_DEVICE void load_all(T* objects, uint32_t count, Load load) {
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    T loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = load(min(first + i * blockDim.x, count - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * blockDim.x < count) objects[first + i * blockDim.x] = loaded[i];
    }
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
    for (int i = 0; i < kInFlight; ++i) offset[i] = offsets[min(first + i * blockDim.x, count - 1)];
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

using ScanStorage = uint32_t[32];

template <typename Value, typename Sum>
JAX_TOPK_DEVICE PrefixSumOf<Sum> block_prefix_sum(Value value, Sum (&storage)[32]) {
  const Sum through = warp_inclusive_sum<Sum>(value);
  if (lane_id() == 31) storage[warp_id()] = through;
  __syncthreads();
  const Sum of_warp = lane_id() < warp_count() ? storage[lane_id()] : 0;
  const auto sum = [](Sum own) -> Sum {
    return sizeof(Sum) == sizeof(uint32_t) ? warp_sum(own) : warp_wide_sum(own);
  };
  return {sum(lane_id() < warp_id() ? of_warp : 0) + through - value, sum(of_warp)};
}

struct MinMax {
  uint32_t min = ~0u, max = 0;

  JAX_TOPK_DEVICE void include(uint32_t value) {
    min = jax_topk::min(min, value), max = jax_topk::max(max, value);
  }
};

using MinMaxStorage = uint2[2][32];

template <int kCount>
JAX_TOPK_DEVICE void block_min_max(MinMax (&ranges)[kCount], MinMaxStorage& storage) {
  static_assert(kCount <= 2);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint2 of_warp{warp_min(ranges[i].min), warp_max(ranges[i].max)};
    if (lane_id() == 0) storage[i][warp_id()] = of_warp;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint2 of_warp = storage[i][min(lane_id(), warp_count() - 1)];
    ranges[i] = {warp_min(of_warp.x), warp_max(of_warp.y)};
  }
}

}  // namespace jax_topk
