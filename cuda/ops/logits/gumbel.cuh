// The noise that jax.random.categorical adds to one entry, for a partitionable threefry key.
#pragma once

#include <cfloat>

#include "collectives/warp.cuh"
#include "ops/logits/logits.h"

namespace jax_topk {

// Threefry-2x32 with 20 rounds. JAX folds the two words of its result into one.
JAX_TOPK_DEVICE uint32_t random_bits(const uint32_t (&key)[2], uint64_t counter) {
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDAu};
  uint32_t a = static_cast<uint32_t>(counter >> 32) + key[0];
  uint32_t b = static_cast<uint32_t>(counter) + key[1];
#pragma unroll
  for (int round = 1; round <= 20; ++round) {
    const int rotation = kRotations[(round - 1) % 8];
    a += b;
    b = (b << rotation | b >> (32 - rotation)) ^ a;
    if (round % 4) continue;
    a += schedule[round / 4 % 3];
    b += schedule[(round / 4 + 1) % 3] + round / 4;
  }
  return a ^ b;
}

JAX_TOPK_DEVICE float uniform(const NoiseSource& source, uint64_t counter) {
  return __uint_as_float(random_bits(source.key, counter) >> 9 | 0x3F800000u) - 1;
}

JAX_TOPK_DEVICE float gumbel(const NoiseSource& source, uint32_t n, uint32_t index) {
  return -logf(-logf(fmaxf(uniform(source, uint64_t{source.row} * n + index), FLT_MIN)));
}

// JAX's mode="high". A second uniform number, from after those of all `rows`, lengthens the tail.
JAX_TOPK_DEVICE float wide_gumbel(const NoiseSource& source, uint32_t rows, uint32_t n,
                                  uint32_t index) {
  const uint64_t counter = uint64_t{source.row} * n + index;
  float tail = uniform(source, counter);
  if (tail < 0.5f)
    tail = tail + 0x1p-23f * uniform(source, counter + uint64_t{rows} * n) + 0x1p-47f;
  return -logf(-log1pf(-tail));
}

}  // namespace jax_topk
