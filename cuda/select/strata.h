// Where a row is sampled to estimate a cutoff. It decides speed alone, never the answer.
//
// The row's 16-byte vectors are cut into equal strata, and one vector is drawn from each. The draw
// follows a seed that is new for every launch, so no data can be out of step with it but by luck.
#pragma once

#include <cmath>

#include "select/tuning.h"

namespace jax_topk {

// Sizing a sample delays every row, and needs few digits. All other float arithmetic is IEEE's.
#ifdef __CUDA_ARCH__
JAX_TOPK_HOST_DEVICE float rough_quotient(float a, float b) { return __fdividef(a, b); }
JAX_TOPK_HOST_DEVICE float rough_sqrt(float value) { return value * rsqrtf(fmaxf(value, 1e-6f)); }
#else
JAX_TOPK_HOST_DEVICE float rough_quotient(float a, float b) { return a / b; }
JAX_TOPK_HOST_DEVICE float rough_sqrt(float value) { return sqrtf(value); }
#endif

// Its upper half is the well mixed one.
JAX_TOPK_HOST_DEVICE uint32_t scramble(uint32_t value) {
  value *= 0x9E3779B1u;
  return (value ^ (value >> 15)) * 0x85EBCA6Bu;
}

// `count` strata, 65536 at most, of a range that is at least as long. Two neighbours may draw the
// place that they share.
class Strata {
 public:
  JAX_TOPK_HOST_DEVICE Strata(uint32_t length, uint32_t count, uint32_t seed)
      : seed_(seed), length_(length), share_(~0u / max(1u, count)) {}

  JAX_TOPK_HOST_DEVICE uint32_t luck(uint32_t stratum) const {
    return scramble(stratum + 1 + seed_);
  }

  JAX_TOPK_HOST_DEVICE uint32_t draw(uint32_t stratum) const {
    return part_of(length_, stratum * share_ + part_of(share_, luck(stratum)));
  }

 private:
  JAX_TOPK_HOST_DEVICE static uint32_t part_of(uint32_t whole, uint32_t fraction) {
    return static_cast<uint32_t>(uint64_t{whole} * fraction >> 32);
  }

  uint32_t seed_, length_, share_;  // Fractions are in units of 2^-32.
};

// A thread draws `depth` vectors and keeps the best entry at each of a vector's places: a "group".
// Neighbours thus fall in different groups, and a sorted row looks no worse than a shuffled one.
struct SampleSize {
  uint32_t threads;  // The whole block, unless the depth is 1.
  uint32_t depth;

  JAX_TOPK_HOST_DEVICE SampleSize(uint32_t vectors, uint32_t length, uint32_t k,
                                  uint32_t block_threads, uint32_t max_depth) {
    threads = min(block_threads, vectors);
    const float wanted =
        min(rough_quotient(kGroupLoad * length, k) + 0.5f, static_cast<float>(max_depth));
    depth = max(1u, static_cast<uint32_t>(wanted));
    while (depth > 1 && depth * threads > vectors) depth /= 2;
  }

  JAX_TOPK_HOST_DEVICE uint32_t vectors() const { return threads * depth; }
};

// How far the number of sampled winners may stray from `expected`. On a sorted row it is off by
// up to one vector, whatever its size.
JAX_TOPK_HOST_DEVICE float sample_margin(float expected, float deviations, int vector_length) {
  return deviations * rough_sqrt(expected) + vector_length + 1;
}

JAX_TOPK_HOST_DEVICE uint32_t rank_tolerance(uint32_t rank) { return rank / kRankTolerance + 1; }

}  // namespace jax_topk
