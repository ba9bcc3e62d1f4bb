#pragma once

#include "vectorised.h"

namespace jax_topk {

// Stands in for the bits of a search's float32 score. Every zero reads as +0, and every NaN as the
// quiet one with no sign or payload.
struct Score {
  float stored;

  Score() = default;
  explicit Score(uint32_t bits) : stored(bit_cast<float>(bits)) {}

  operator uint32_t() const {
    constexpr uint32_t kQuietNan = 0x7FC00000;
    return choose(stored == stored, bit_cast<uint32_t>(stored + 0.f), kQuietNan);  // -0 + 0 is +0.
  }
};

}  // namespace jax_topk
