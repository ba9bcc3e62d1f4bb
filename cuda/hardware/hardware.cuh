// Device code that depends on the architecture. tests/native has a second version of this folder's
// headers, which runs the same kernels on a CPU.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define JAX_TOPK_DEVICE __device__ __forceinline__
// For a rare path: out of line, it takes no registers from the usual one.
#define JAX_TOPK_COLD __device__ __noinline__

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

JAX_TOPK_DEVICE float float16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

JAX_TOPK_DEVICE uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0u, value);
#else
  for (int step = 16; step; step /= 2) value = min(value, __shfl_xor_sync(~0u, value, step));
  return value;
#endif
}

JAX_TOPK_DEVICE uint32_t warp_sum(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, value);
#else
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
#endif
}

// The plan never asks for a cluster from code built for an earlier architecture.
JAX_TOPK_DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
#endif
}

// Arrives without ordering this thread's memory accesses, so without waiting for them.
JAX_TOPK_DEVICE void cluster_arrive_relaxed() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}

JAX_TOPK_DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

// The same place in the shared memory of another block of the cluster.
template <typename T>
JAX_TOPK_DEVICE T* in_cluster_block(T* local, uint32_t block) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(local, block));
#else
  return local;
#endif
}

}  // namespace jax_topk
