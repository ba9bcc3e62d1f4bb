// Small helpers that compile for the host and for the device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAX_TOPK_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define JAX_TOPK_HOST_DEVICE inline
#endif

namespace jax_topk {

// These take values. The standard ones take references, which device code cannot bind to constants.
template <typename T>
JAX_TOPK_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JAX_TOPK_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
JAX_TOPK_HOST_DEVICE constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <typename T>
JAX_TOPK_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
JAX_TOPK_HOST_DEVICE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace jax_topk
