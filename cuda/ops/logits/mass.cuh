// The weight with which radix select finds a nucleus.
#pragma once

#include <cfloat>

#include "arch/floats.cuh"
#include "ops/logits/logits.h"
#include "select/radix_select.cuh"

namespace jax_topk {

using Mass = uint64_t;  // In fixed point, so that a sum's order cannot matter.

// No better entry weighs less than this. The exponential is not promised to be monotonic.
JAX_TOPK_DEVICE Mass less_rounding(Mass mass) { return mass - min(mass, (mass >> 20) + 1); }

// Weighs items by their probability, relative to the best one's.
template <typename Bits>
class ByMass {
 public:
  using Sum = Mass;

  JAX_TOPK_DEVICE ByMass(const LogitsProblem& problem, float best, float temperature)
      : problem_(problem) {
    half_best_ = 0.5f * best;
    steepness_ = fminf(__fdiv_rn(2 * kLog2OfE, temperature), FLT_MAX);
    // Rounding costs a row of 2^17 entries under 2^-24 of its mass, and no sum reaches 2^63.
    unit_ = Mass{1} << min(40, 30 + __clz(problem.input.n));
  }

  JAX_TOPK_DEVICE float logit_of_bits(uint32_t bits) const {
    return to_float<Bits>(bits, problem_.type);
  }
  JAX_TOPK_DEVICE float logit(KeyIndex item) const {
    return logit_of_bits(problem_.input.codec.template bits<Bits>(key_of(item)));
  }

  // Halves cannot overflow when they are subtracted.
  JAX_TOPK_DEVICE float log2_ratio(float logit) const {
    return fmaf(logit, 0.5f, -half_best_) * steepness_;
  }
  // A mass as a multiple of the best entry's.
  JAX_TOPK_DEVICE float in_bests(Mass mass) const { return static_cast<float>(mass) / unit_; }
  JAX_TOPK_DEVICE Mass of_bests(float bests) const { return __float2ull_rn(bests * unit_); }

  // Both are 0 for a NaN.
  JAX_TOPK_DEVICE float ratio(float logit) const { return fmaxf(quick_exp2(log2_ratio(logit)), 0); }
  JAX_TOPK_DEVICE Mass mass(float logit, float times = 1) const {
    return of_bests(ratio(logit) * times);
  }

  JAX_TOPK_DEVICE Mass weight_of_bits(uint32_t bits) const { return mass(logit_of_bits(bits)); }
  JAX_TOPK_DEVICE Mass weight(KeyIndex item) const { return mass(logit(item)); }

  JAX_TOPK_DEVICE Mass at_least(KeyIndex item) const { return less_rounding(weight(item)); }

 private:
  const LogitsProblem& problem_;
  float half_best_, steepness_, unit_;
};

}  // namespace jax_topk
