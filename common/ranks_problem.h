// What max_over_ranks is asked, and its order.
#pragma once

#include <type_traits>

#include "common/keys.h"

namespace jax_topk {

// `x` is [outer, ranks, inner], and the results are [outer, inner].
struct RanksProblem {
  int64_t outer;
  int64_t inner;
  int32_t ranks;
  ElementType type;
  const void* x;
  void* values;  // Pairs of float32 value and rank, if `winners` is null.
  int32_t* winners;
};

// Calls `function` with the type as a constant.
template <typename Function>
void with_element_type(ElementType type, Function function) {
  using Type = ElementType;
  using std::integral_constant;
  if (type == Type::kFloat32) return function(integral_constant<Type, Type::kFloat32>{});
  if (type == Type::kBfloat16) return function(integral_constant<Type, Type::kBfloat16>{});
  if (type == Type::kFloat16) return function(integral_constant<Type, Type::kFloat16>{});
  if (type == Type::kInt32) return function(integral_constant<Type, Type::kInt32>{});
  function(integral_constant<Type, Type::kUint32>{});
}

template <ElementType kType>
using BitsOf = std::conditional_t<bytes_of(kType) == 2, uint16_t, uint32_t>;

// Unlike top-k's keys, these follow numpy.argmax: the larger wins, all NaNs tie above everything,
// and the two zeros tie.
template <ElementType kType>
JAX_TOPK_HOST_DEVICE int32_t argmax_key(uint32_t bits) {
  if constexpr (kType == ElementType::kInt32) {
    return bits;
  } else if constexpr (kType == ElementType::kUint32) {
    return bits ^ 0x80000000u;
  } else {
    constexpr uint32_t kSign = 1u << (8 * bytes_of(kType) - 1);
    constexpr int32_t kInfinity = make_codec(kType, false).padding;
    const int32_t magnitude = bits & (kSign - 1);
    if (magnitude > kInfinity) return INT32_MAX;
    return bits & kSign ? -magnitude : magnitude;
  }
}

}  // namespace jax_topk
