// Small helpers that compile for the host and for the device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAX_TOPK_SHARED __host__ __device__ __forceinline__
#else
#define JAX_TOPK_SHARED inline
#endif

namespace jax_topk {

constexpr int kVectorBytes = 16;  // The widest load.

template <typename T>
JAX_TOPK_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JAX_TOPK_SHARED constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
JAX_TOPK_SHARED constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <typename T>
JAX_TOPK_SHARED constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
JAX_TOPK_SHARED constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

constexpr int64_t ceil_power_of_two(int64_t value) {
  int64_t power = 1;
  while (power < value) power *= 2;
  return power;
}

constexpr int64_t floor_power_of_two(int64_t value) { return ceil_power_of_two(value / 2 + 1); }

constexpr int power_of_two_within(int64_t value, int low, int high) {
  return static_cast<int>(clamped<int64_t>(ceil_power_of_two(value), low, high));
}

}  // namespace jax_topk
