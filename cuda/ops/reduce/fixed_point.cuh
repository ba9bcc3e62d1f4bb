// Sums of floats that come out the same in any order, since they are made in integers.
#pragma once

#include "arch/floats.cuh"

namespace jax_topk {

// The units of one sum: 2^-40 of the power of two above its largest term.
class FixedPoint {
 public:
  static constexpr int64_t kMaxTerms = int64_t{1} << 23;

  // They order as magnitudes do, with infinities and NaNs above all.
  JAX_TOPK_DEVICE static uint32_t exponent_of(float term) {
    return __float_as_uint(term) >> 23 & kNotFinite;
  }

  JAX_TOPK_DEVICE explicit FixedPoint(uint32_t largest_exponent)
      : exponent_(max(largest_exponent, 1u)) {}

  // Beside a term that is not finite, the two halves count the +inf and the -inf. NaN is both.
  JAX_TOPK_DEVICE uint64_t units(float term) const {
    if (exponent_ == kNotFinite) return !(term < INFINITY) | uint64_t{!(term > -INFINITY)} << 32;
    return __float2ll_rn(term * power_of_two(kNotFinite - exponent_) * 0x1p38f);
  }

  JAX_TOPK_DEVICE float value(uint64_t units) const {
    if (exponent_ == kNotFinite)
      return (static_cast<uint32_t>(units) ? INFINITY : 0) - (units >> 32 ? INFINITY : 0);
    return static_cast<float>(static_cast<int64_t>(units)) * 0x1p-39f * power_of_two(exponent_);
  }

 private:
  static constexpr uint32_t kNotFinite = 255;

  // The unit itself may be out of a float's range, so scaling takes this and a constant.
  JAX_TOPK_DEVICE static float power_of_two(uint32_t biased_exponent) {
    return __uint_as_float(biased_exponent << 23);
  }

  uint32_t exponent_;
};

}  // namespace jax_topk
