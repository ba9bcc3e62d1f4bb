// Device code that depends on the architecture. tests/support/native has a second version of this
// file and of stream.h, which run the same kernels on a CPU.
#pragma once

#include <cuda_runtime.h>

#include "arch/sizes.h"

#define JAX_TOPK_DEVICE __device__ __forceinline__
// For a rare path: out of line, it takes no registers from the usual one.
#define JAX_TOPK_COLD __device__ __noinline__

#define JAX_TOPK_NVCC (100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__)
// For sm_90, assemblers before CUDA 12.5 lose a `redux` result that becomes the high half of a
// 64-bit word. Older architectures go without it too, since a driver may assemble their PTX.
#define JAX_TOPK_HAS_REDUX (__CUDA_ARCH__ >= 800 && JAX_TOPK_NVCC >= 1205)

// How many blocks of kMaxBlockThreads a multiprocessor can hold. ptxas warns of a larger bound.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
#define JAX_TOPK_RESIDENT_FULL_BLOCKS 2
#else
#define JAX_TOPK_RESIDENT_FULL_BLOCKS 1
#endif

namespace jax_topk {

JAX_TOPK_DEVICE unsigned char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<unsigned char*>(dynamic_shared);
}

// For data that is read once: it should not push anything out of L1.
JAX_TOPK_DEVICE uint4 load_streaming(const uint4* address) {
  uint4 loaded;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(loaded.x), "=r"(loaded.y), "=r"(loaded.z), "=r"(loaded.w)
               : "l"(address));
  return loaded;
}

// Starts bringing whole, aligned vectors to the L2 cache. One thread asks for them all.
JAX_TOPK_DEVICE void prefetch(const uint4* first, uint32_t vectors) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first),
               "r"(vectors * kVectorBytes));
#endif
}

JAX_TOPK_DEVICE float float16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

JAX_TOPK_DEVICE uint16_t float_to_float16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Within two units in the last place, and exactly 1 at 0. Results under 2^-126 are 0.
JAX_TOPK_DEVICE float quick_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Within one unit in the last place. Subnormal numbers count as 0.
JAX_TOPK_DEVICE float quick_reciprocal(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

JAX_TOPK_DEVICE uint32_t warp_min(uint32_t value) {
#if JAX_TOPK_HAS_REDUX
  return __reduce_min_sync(~0u, value);
#else
  for (int step = 16; step; step /= 2) value = min(value, __shfl_xor_sync(~0u, value, step));
  return value;
#endif
}

JAX_TOPK_DEVICE uint32_t warp_sum(uint32_t value) {
#if JAX_TOPK_HAS_REDUX
  return __reduce_add_sync(~0u, value);
#else
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
#endif
}

// 2 * bits + (value <= limit), through the carry flag: two instructions rather than three.
JAX_TOPK_DEVICE uint32_t shift_in_at_most(uint32_t bits, uint32_t value, uint32_t limit) {
  // This gathers the complement, whose two negations cancel from one call to the next.
  uint32_t above = ~bits;
  asm("{ .reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, %0; }"
      : "+r"(above)
      : "r"(value), "r"(~limit));
  return ~above;
}

// count + (a < b), as a predicated add: the compiler would spend a select on it.
JAX_TOPK_DEVICE uint32_t count_preceding(uint32_t count, uint32_t a, uint32_t b) {
  asm("{ .reg .pred p; setp.lt.u32 p, %1, %2; @p add.u32 %0, %0, 1; }"
      : "+r"(count)
      : "r"(a), "r"(b));
  return count;
}

JAX_TOPK_DEVICE uint32_t count_preceding(uint32_t count, uint64_t a, uint64_t b) {
  asm("{ .reg .pred p; setp.lt.u64 p, %1, %2; @p add.u32 %0, %0, 1; }"
      : "+r"(count)
      : "l"(a), "l"(b));
  return count;
}

// A cluster's barrier, in two halves. It orders writes to a block's own shared memory, and no
// others: the full fence takes half a microsecond. The plan asks for clusters only from sm_90 on.
JAX_TOPK_DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900 && JAX_TOPK_NVCC >= 1208
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed;" ::
          : "memory");
#elif __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
#endif
}

JAX_TOPK_DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

// What another block of the cluster has at the same place in its shared memory.
template <typename T>
JAX_TOPK_DEVICE T read_from_block(const T* local, uint32_t block) {
  T value{};
#if __CUDA_ARCH__ >= 900
  auto address = static_cast<uint32_t>(__cvta_generic_to_shared(local));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  if constexpr (sizeof(T) == 4) {
    asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared::cluster.u64 %0, [%1];" : "=l"(value) : "r"(address) : "memory");
  }
#endif
  return value;
}

}  // namespace jax_topk
