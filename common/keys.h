// The map from a value's bits to an unsigned key. Type and mode end here: everywhere else, the
// smaller key is the better one. jax_topk/_select/keys.py is its twin.
#pragma once

#include "common/portable.h"

namespace jax_topk {

enum class ElementType { kFloat32, kBfloat16, kFloat16, kInt32, kUint32 };

JAX_TOPK_HOST_DEVICE constexpr int bytes_of(ElementType type) {
  return type == ElementType::kBfloat16 || type == ElementType::kFloat16 ? 2 : 4;
}

// Calls `function` with an unsigned integer as wide as an element.
template <typename Function>
auto with_element_bits(int element_bytes, Function function) {
  return element_bytes == 2 ? function(uint16_t{}) : function(uint32_t{});
}

// `Bits` is uint32_t or uint16_t, the element's width; keys are as wide as elements.
struct KeyCodec {
  uint32_t flip;           // XORed onto a value whose top bit is clear.
  uint32_t negative_step;  // Added to `flip` for the others: a multiply-add spares a select.
  uint32_t padding;        // The bits of the worst value, for slots that no entry fills.

  JAX_TOPK_HOST_DEVICE bool is_of_floats() const { return negative_step != 0; }

  template <typename Bits>
  JAX_TOPK_HOST_DEVICE uint32_t key(uint32_t bits) const {
    return bits ^ (flip + (bits >> (8 * sizeof(Bits) - 1)) * negative_step);
  }

  // Of two 16-bit values at once.
  JAX_TOPK_HOST_DEVICE uint32_t key_pair(uint32_t pair) const {
    return pair ^ (flip * 0x10001u + (pair >> 15 & 0x10001u) * negative_step);
  }

  template <typename Bits>
  JAX_TOPK_HOST_DEVICE uint32_t bits(uint32_t key) const {
    return key ^ mask_of<Bits>(key);
  }

  // What was XORed onto the value behind `key`. Both masks agree in the top bit, so any value
  // XORed with this one compares with `key` as its true key does.
  template <typename Bits>
  JAX_TOPK_HOST_DEVICE uint32_t mask_of(uint32_t key) const {
    return flip + ((key ^ flip) >> (8 * sizeof(Bits) - 1)) * negative_step;
  }
};

JAX_TOPK_HOST_DEVICE constexpr KeyCodec make_codec(ElementType type, bool largest) {
  const uint32_t sign = 1u << (8 * bytes_of(type) - 1);
  const uint32_t magnitude = sign - 1, all = sign | magnitude;
  const uint32_t flip = (type == ElementType::kUint32 ? 0 : sign) ^ (largest ? all : 0);
  if (type == ElementType::kInt32 || type == ElementType::kUint32) return {flip, 0, all ^ flip};
  const uint32_t infinity = type == ElementType::kFloat32    ? 0x7F800000
                            : type == ElementType::kBfloat16 ? 0x7F80
                                                             : 0x7C00;
  return {flip, (flip ^ magnitude) - flip, infinity | (largest ? sign : 0)};
}

}  // namespace jax_topk
