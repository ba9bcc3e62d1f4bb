// Elements as float32.
#pragma once

#include <hardware.cuh>

#include "keys.h"

namespace jax_topk {

template <typename Bits>
JAX_TOPK_DEVICE float to_float(uint32_t bits, ElementType type) {
  if constexpr (sizeof(Bits) == 4) return __uint_as_float(bits);
  return type == ElementType::kFloat16 ? float16_to_float(bits) : __uint_as_float(bits << 16);
}

// The larger float has the smaller key.
JAX_TOPK_DEVICE uint32_t key_of_float(float value) {
  return make_codec(ElementType::kFloat32, true).key<uint32_t>(__float_as_uint(value));
}

JAX_TOPK_DEVICE float float_of_key(uint32_t key) {
  return __uint_as_float(make_codec(ElementType::kFloat32, true).bits<uint32_t>(key));
}

}  // namespace jax_topk
