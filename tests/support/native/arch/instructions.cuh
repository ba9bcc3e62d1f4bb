// cuda/arch/instructions.cuh for a CPU: it runs the real kernels, one fiber for each thread.
//
// Threads run one at a time, in a shuffled order, each until it has to wait. A missing barrier
// therefore shows as a wrong answer, and a barrier that not all reach as an error.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "arch/sizes.h"

#define JAX_TOPK_DEVICE inline
#define JAX_TOPK_COLD inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct dim3 {
  uint32_t x, y, z;
  dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// Every lane's `value`, once all 32 have given theirs.
const uint64_t* gather_from_warp(uint64_t value);
bool __syncthreads_or(bool flag);
inline void __syncthreads() { __syncthreads_or(false); }
inline void __threadfence() {}
inline void __syncwarp() { gather_from_warp(0); }

template <typename T>
T __shfl_sync(uint32_t, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, gather_from_warp(bits) + (lane & 31), sizeof value);
  return value;
}
template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}
template <typename T>
T __shfl_up_sync(uint32_t mask, T value, uint32_t step) {
  return __shfl_sync(mask, value, threadIdx.x % 32 < step ? threadIdx.x : threadIdx.x - step);
}
template <typename Combine>
uint32_t reduce_warp(uint32_t value, Combine combine) {
  const uint64_t* all = gather_from_warp(value);
  uint32_t result = all[0];
  for (int lane = 1; lane < 32; ++lane) result = combine(result, all[lane]);
  return result;
}
inline uint32_t __ballot_sync(uint32_t, bool flag) {
  return reduce_warp(uint32_t{flag} << threadIdx.x % 32, std::bit_or<uint32_t>());
}
inline bool __any_sync(uint32_t mask, bool flag) { return __ballot_sync(mask, flag); }

inline uint32_t __match_any_sync(uint32_t, uint32_t value) {
  const uint64_t* all = gather_from_warp(value);
  uint32_t peers = 0;
  for (int lane = 0; lane < 32; ++lane) peers |= uint32_t{all[lane] == value} << lane;
  return peers;
}

inline uint32_t __float_as_uint(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return bits;
}
inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_ru(float a, float b, float c) {
  const float nearest = std::fma(a, b, c);
  const long double rest = static_cast<long double>(c) - nearest;
  const bool is_low = std::isinf(nearest) ? nearest < 0 && std::isfinite(double{a} * b + c)
                                          : double{a} * b + rest > 0;
  return is_low ? std::nextafter(nearest, INFINITY) : nearest;
}
inline uint64_t __float2ull_rn(float value) { return std::llrint(value); }
inline int64_t __float2ll_rn(float value) { return std::llrint(value); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  return std::max(a & 0xFFFF, b & 0xFFFF) | std::max(a >> 16, b >> 16) << 16;
}
inline uint32_t __vminu2(uint32_t a, uint32_t b) { return ~__vmaxu2(~a, ~b); }
inline uint32_t __viaddmin_u16x2(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int at) { return std::min<uint16_t>((a >> at) + (b >> at), c >> at); };
  return half(0) | uint32_t{half(16)} << 16;
}

template <typename T>
T replace(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}
inline uint32_t atomicAdd(uint32_t* at, uint32_t value) { return replace(at, *at + value); }
inline void atomicAdd(unsigned long long* at, unsigned long long value) { *at += value; }
inline uint32_t atomicExch(uint32_t* at, uint32_t value) { return replace(at, value); }
inline uint32_t atomicOr(uint32_t* at, uint32_t value) { return replace(at, *at | value); }
inline uint32_t atomicMax(uint32_t* at, uint32_t value) {
  return replace(at, std::max(*at, value));
}
inline uint32_t atomicMin(uint32_t* at, uint32_t value) {
  return replace(at, std::min(*at, value));
}

// Counts the bytes read, and fails on a misaligned address.
void note_read(const void* address, size_t bytes);
template <typename T>
T __ldg(const T* address) {
  note_read(address, sizeof(T));
  return *address;
}

template <typename T>
void __stcs(T* address, T value) {
  *address = value;
}

namespace jax_topk {

unsigned char* shared_memory();
inline uint4 load_streaming(const uint4* address) { return __ldg(address); }
inline void prefetch(const uint4*, uint32_t) {}
inline float float16_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float magnitude =
      exponent == 31 ? (mantissa ? NAN : INFINITY)
                     : std::ldexp(mantissa + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return bits >> 15 ? -magnitude : magnitude;
}
inline uint16_t float_to_float16(float value) {
  const uint32_t sign = std::signbit(value) << 15;
  if (!(std::abs(value) < 65520)) return sign | (value != value ? 0x7FFF : 0x7C00);
  const int exponent = std::ilogb(std::max(std::abs(value), 0x1p-14f));
  return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(std::abs(value), 10 - exponent)));
}
// The C library's neither passes over a signalling NaN nor prefers +0 to -0, as a GPU's does.
inline float fmaxf(float a, float b) {
  return a != a || a < b || (a == b && std::signbit(a)) ? b : a;
}
inline float quick_exp2(float exponent) { return std::exp2(exponent); }
inline float quick_reciprocal(float value) { return 1 / value; }
inline uint32_t warp_min(uint32_t value) {
  return reduce_warp(value, [](uint32_t a, uint32_t b) { return std::min(a, b); });
}
inline uint32_t warp_sum(uint32_t value) { return reduce_warp(value, std::plus<uint32_t>()); }

inline uint32_t shift_in_at_most(uint32_t bits, uint32_t value, uint32_t limit) {
  return 2 * bits + (value <= limit);
}
inline uint32_t count_preceding(uint32_t count, uint64_t a, uint64_t b) { return count + (a < b); }

void cluster_arrive();
void cluster_wait();
unsigned char* shared_memory_of(uint32_t block);
template <typename T>
T read_from_block(const T* local, uint32_t block) {
  const auto offset = reinterpret_cast<const unsigned char*>(local) - shared_memory();
  return *reinterpret_cast<const T*>(shared_memory_of(block) + offset);
}

}  // namespace jax_topk
