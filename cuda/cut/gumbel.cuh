// The noise that jax.random.categorical adds to one entry, for a partitionable threefry key.
#pragma once

#include <cfloat>

#include "cut/cut.h"
#include "pieces/warp.cuh"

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

JAX_TOPK_DEVICE float gumbel(const NoiseSource& source, uint32_t n, uint32_t index) {
  const uint32_t bits = random_bits(source.key, uint64_t{source.row} * n + index);
  const float uniform = __uint_as_float(bits >> 9 | 0x3F800000u) - 1;
  return -logf(-logf(fmaxf(uniform, FLT_MIN)));
}

}  // namespace jax_topk
