// Where a row is sampled to estimate a cutoff. It decides speed alone, never the answer.
//
// The row's 16-byte vectors are cut into equal strata, and one vector is drawn from each. A thread
// draws `depth` of them and keeps the best entry at each place of a vector: a "group". Neighbours
// thus fall in different groups, and a sorted row looks no worse than a shuffled one.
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

struct Strata {
  uint32_t threads;
  uint32_t depth;
  uint32_t width;     // Whole vectors in a stratum,
  uint32_t fraction;  // and 65536ths of one.

  JAX_TOPK_HOST_DEVICE Strata(uint32_t vectors, uint32_t length, uint32_t k, uint32_t block_threads,
                              uint32_t max_depth) {
    threads = min(block_threads, vectors);
    const float wanted =
        min(rough_quotient(kGroupLoad * length, k) + 0.5f, static_cast<float>(max_depth));
    depth = max(1u, static_cast<uint32_t>(wanted));
    while (depth > 1 && depth * threads > vectors) depth /= 2;
    const uint32_t strata = max(1u, count());
    width = vectors / strata;
    fraction = ((vectors - width * strata) << 16) / strata;
  }

  JAX_TOPK_HOST_DEVICE uint32_t count() const { return threads * depth; }

  // The place is hashed so that a periodic row cannot keep step with it.
  JAX_TOPK_HOST_DEVICE uint32_t vector(uint32_t stratum) const {
    uint32_t hash = (stratum + 1) * 0x9E3779B1u;
    hash = (hash ^ (hash >> 15)) * 0x85EBCA6Bu;
    const auto offset = static_cast<uint32_t>((static_cast<uint64_t>(hash) * width) >> 32);
    return stratum * width + ((stratum * fraction) >> 16) + offset;
  }
};

// How far the number of sampled winners may stray from `expected`. On a sorted row it is off by
// up to one vector, whatever its size.
JAX_TOPK_HOST_DEVICE float sample_margin(float expected, float deviations, int vector_length) {
  return deviations * rough_sqrt(expected) + vector_length + 1;
}

JAX_TOPK_HOST_DEVICE uint32_t rank_tolerance(uint32_t rank) { return rank / kRankTolerance + 1; }

}  // namespace jax_topk
