// Where a row is sampled and what the sample says. It decides speed alone, never the answer.
//
// The row's 16-byte vectors are cut into equal strata, and one vector is drawn from each. A thread
// draws `depth` of them and keeps the best entry at each place of a vector: a "group". Neighbours
// thus fall in different groups, and a sorted row looks no worse than a shuffled one.
#pragma once

#include <cmath>

#include "common/portable.h"

namespace jax_topk {

// The share of groups that should hold a winner. Fewer wastes groups; more hides winners behind
// each other, which lets more entries through the cutoff.
constexpr float kGroupLoad = 0.15f;

// Sizing a sample delays every row, and needs few digits. All other float arithmetic is IEEE's.
JAX_TOPK_SHARED float rough_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

JAX_TOPK_SHARED float rough_sqrt(float value) {
#ifdef __CUDA_ARCH__
  return value * rsqrtf(fmaxf(value, 1e-6f));
#else
  return sqrtf(value);
#endif
}

struct Strata {
  uint32_t threads;
  uint32_t depth;
  uint32_t width;     // Whole vectors in a stratum,
  uint32_t fraction;  // and 65536ths of one.

  JAX_TOPK_SHARED Strata(uint32_t vectors, uint32_t length, uint32_t k, uint32_t block_threads,
                         uint32_t most_depth) {
    threads = lesser(block_threads, vectors);
    const float wanted =
        lesser(rough_quotient(kGroupLoad * length, k) + 0.5f, static_cast<float>(most_depth));
    depth = greater(1u, static_cast<uint32_t>(wanted));
    while (depth > 1 && depth * threads > vectors) depth /= 2;
    const uint32_t strata = greater(1u, count());
    width = vectors / strata;
    fraction = ((vectors - width * strata) << 16) / strata;
  }

  JAX_TOPK_SHARED uint32_t count() const { return threads * depth; }

  // The place is hashed so that a periodic row cannot keep step with it.
  JAX_TOPK_SHARED uint32_t vector(uint32_t stratum) const {
    uint32_t hash = (stratum + 1) * 0x9E3779B1u;
    hash = (hash ^ (hash >> 15)) * 0x85EBCA6Bu;
    const auto offset = static_cast<uint32_t>((static_cast<uint64_t>(hash) * width) >> 32);
    return stratum * width + ((stratum * fraction) >> 16) + offset;
  }
};

// How far the number of sampled winners may stray from `expected`. On a sorted row it is off by
// up to one vector, whatever its size.
JAX_TOPK_SHARED float sample_margin(float expected, float deviations, int vector_length) {
  return deviations * rough_sqrt(expected) + vector_length + 1;
}

// About one row of independent entries in 10^4 lands outside this many standard deviations.
constexpr float kDeviations = 3.5f;

// A cutoff may keep this many groups more than asked for, which saves a round of the descent.
JAX_TOPK_SHARED uint32_t rank_tolerance(uint32_t rank) { return rank / 16 + 1; }

}  // namespace jax_topk
