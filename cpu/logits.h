// Reads logits of any float type as float32 bits, in ways that the compiler vectorises.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/top_k_problem.h"
#include "vectorised.h"

namespace jax_topk {

constexpr uint32_t kSign = 0x80000000, kInfinity = 0x7F800000, kMasked = kSign | kInfinity;
constexpr KeyCodec kLogitCodec = make_codec(ElementType::kFloat32, true);

inline uint32_t without_nan(uint32_t bits) {
  return choose(bit_cast<float>(bits) > -INFINITY, bits, kMasked);
}

inline uint32_t key_of(uint32_t bits) { return kLogitCodec.key<uint32_t>(without_nan(bits)); }

inline uint32_t bits_of(uint32_t key) { return kLogitCodec.bits<uint32_t>(key); }

inline float logit_of(uint32_t key) { return bit_cast<float>(bits_of(key)); }

inline uint32_t widen_float16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7FFF;
  const uint32_t normal = (magnitude << 13) + choose(magnitude >= 0x7C00, 224 << 23, 112 << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(int32_t(magnitude) * 0x1p-24f);
  return (bits << 16 & kSign) | choose(magnitude < 0x400, subnormal, normal);
}

struct Requests {
  const float* settings;  // A temperature, and min-p after it if there is one.
  bool has_min_p;
  bool is_shared;  // Or else each row has its own.

  const float* of(int64_t row) const { return settings + (is_shared ? 0 : row << has_min_p); }
  float temperature(int64_t row) const { return of(row)[0]; }
  float min_p(int64_t row) const { return has_min_p ? of(row)[1] : 0; }
};

inline double log_of_min_p(float min_p) { return min_p > 0 ? std::log(double{min_p}) : -INFINITY; }

// The key of `exact` rounded up to a float. NaN counts as -inf.
inline uint32_t key_from(double exact) {
  const float nearest = exact;
  return key_of(bit_cast<uint32_t>(nearest)) - (nearest < exact);
}

// The lowest logit that meets min-p and has a finite quotient, in a row that keeps more than one.
inline float least_logit(uint32_t best_key, float temperature, double log_min_p) {
  const double best = logit_of(best_key);
  const double at_most_one =
      bit_cast<float>(min(bit_cast<uint32_t>(temperature), bit_cast<uint32_t>(1.f)));
  const uint32_t key =
      min(key_from(best + temperature * log_min_p), key_from(-FLT_MAX * at_most_one));
  return logit_of(max(key, best_key));
}

// Whole rows of floats. It has no results.
struct Logits : TopKProblem {
  ElementType type;
};

// Calls `function` with a function from a place in `row` to that logit, as float32 bits.
template <typename Function>
auto with_logits(const Logits& input, int64_t row, Function function) {
  const Window whole{0, input.n};
  if (input.type == ElementType::kFloat32) {
    const uint32_t* logits = input.entries<uint32_t>(row, whole);
    return function([=](int64_t i) { return logits[i]; });
  }
  const uint16_t* logits = input.entries<uint16_t>(row, whole);
  if (input.type == ElementType::kBfloat16)
    return function([=](int64_t i) { return uint32_t{logits[i]} << 16; });
  return function([=](int64_t i) { return widen_float16(logits[i]); });
}

}  // namespace jax_topk
