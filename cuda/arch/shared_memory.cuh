// A kernel's shared memory is one struct for what has a fixed size, then arrays that its plan
// sizes.
#pragma once

#include "arch/instructions.cuh"

namespace jax_topk {

template <typename Storage>
JAX_TOPK_DEVICE Storage& shared(int offset = 0) {
  return *reinterpret_cast<Storage*>(shared_memory() + offset);
}

template <typename T>
struct SharedArray {
  int32_t offset;

  JAX_TOPK_DEVICE T* data() const { return &shared<T>(offset); }
};

// Places an array, aligned for vectors, after the `bytes` that are in use, and adds it to them.
template <typename T>
void append(SharedArray<T>& array, int64_t length, int32_t& bytes) {
  array.offset = round_up(bytes, kVectorBytes);
  bytes = static_cast<int32_t>(min<int64_t>(array.offset + length * sizeof(T), 1 << 30));
}

}  // namespace jax_topk
