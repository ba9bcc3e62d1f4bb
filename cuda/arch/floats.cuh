// Elements as float32, and a little arithmetic on them.
#pragma once

#include <type_traits>

#include "arch/instructions.cuh"
#include "common/keys.h"

namespace jax_topk {

constexpr float kLog2OfE = 1.44269504f;

JAX_TOPK_DEVICE float quick_exp(float exponent) { return quick_exp2(exponent * kLog2OfE); }

template <typename Bits>
JAX_TOPK_DEVICE float to_float(uint32_t bits, ElementType type) {
  if constexpr (sizeof(Bits) == 4) return __uint_as_float(bits);
  return type == ElementType::kFloat16 ? float16_to_float(bits) : __uint_as_float(bits << 16);
}

// Rounds to nearest, ties to even.
JAX_TOPK_DEVICE void store_float(void* array, int64_t place, float value, ElementType type) {
  const uint32_t bits = __float_as_uint(value);
  if (type == ElementType::kFloat32) {
    static_cast<uint32_t*>(array)[place] = bits;
  } else {
    const uint16_t bfloat16 = value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    static_cast<uint16_t*>(array)[place] =
        type == ElementType::kFloat16 ? float_to_float16(value) : bfloat16;
  }
}

// KeyCodec's map for the largest floats, in half the instructions. It is its own inverse.
template <typename Bits>
JAX_TOPK_DEVICE uint32_t flip_float(uint32_t bits) {
  const uint32_t negative = static_cast<std::make_signed_t<Bits>>(bits) >> 31;
  return bits ^ (~negative & static_cast<Bits>(~0u) >> 1);
}

JAX_TOPK_DEVICE uint32_t key_of_float(float value) {
  return flip_float<uint32_t>(__float_as_uint(value));
}
JAX_TOPK_DEVICE float float_of_key(uint32_t key) {
  return __uint_as_float(flip_float<uint32_t>(key));
}

}  // namespace jax_topk
