// The sizes that the hardware likes.
#pragma once

#include "common/portable.h"

namespace jax_topk {

constexpr int kVectorBytes = 16;  // The widest load.
constexpr int kMaxBlockThreads = 1024, kMaxClusterBlocks = 16;

constexpr int64_t ceil_power_of_two(int64_t value) {
  int64_t power = 1;
  while (power < value) power *= 2;
  return power;
}

constexpr int64_t floor_power_of_two(int64_t value) { return ceil_power_of_two(value / 2 + 1); }

constexpr int power_of_two_within(int64_t value, int low, int high) {
  return static_cast<int>(clamp<int64_t>(ceil_power_of_two(value), low, high));
}

}  // namespace jax_topk
