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

// A row's noise, in two steps. The `tail` is the chance of more noise than a token's, so that
// noise is under -log(tail). `kIsWide` is JAX's mode="high", which has a longer tail.
template <bool kIsWide>
class Gumbel {
 public:
  static constexpr float kLeastTail = kIsWide ? 0x1p-47f : 0x1p-23f;

  JAX_TOPK_DEVICE Gumbel(const LogitsProblem& problem, int64_t row)
      : key_{problem.word(Word::kKeyHigh, row), problem.word(Word::kKeyLow, row)},
        first_(uint64_t{problem.word(Word::kRow, row)} * problem.input.n),
        count_(kIsWide ? uint64_t{problem.word(Word::kRows, row)} * problem.input.n : 0) {}

  JAX_TOPK_DEVICE float tail(uint32_t token) const {
    const float coarse = one_to_two(first_ + token);
    if (!kIsWide) return 2 - coarse;
    if (coarse >= 1.5f) return coarse - 1;
    // A second number, from after those of all the rows that share the key.
    return (coarse - 1) + 0x1p-23f * (one_to_two(first_ + token + count_) - 1) + kLeastTail;
  }

  JAX_TOPK_DEVICE static float noise(float tail) {
    return -logf(kIsWide ? -log1pf(-tail) : -logf(fmaxf(1 - tail, FLT_MIN)));
  }

 private:
  JAX_TOPK_DEVICE float one_to_two(uint64_t counter) const {
    return __uint_as_float(random_bits(key_, counter) >> 9 | 0x3F800000u);
  }

  uint32_t key_[2];
  uint64_t first_, count_;
};

}  // namespace jax_topk
