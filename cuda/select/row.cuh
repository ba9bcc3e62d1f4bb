// A long row as the sampled kernels see it: aligned vectors, and items that rank its entries.
#pragma once

#include "arch/vector.cuh"
#include "collectives/warp.cuh"
#include "common/key_index.h"
#include "common/top_k_problem.h"

namespace jax_topk {

// Positions count from the 16-byte boundary at or before the window's first entry.
template <typename Bits>
struct Row {
  static constexpr uint32_t kVectorLength = Vector<Bits>::kLength;

  const TopKProblem& problem;
  int64_t number;
  const Bits* origin;
  uint32_t first, end;
  uint32_t first_vector, vectors;  // Those that lie wholly inside the window.
  uint32_t winners;                // k, or the window's length if that is less.
  int32_t index_of_origin;
  int spread;  // Positions are shifted to the top of their half, so that bins can split ties.

  JAX_TOPK_DEVICE Row(const TopKProblem& problem, int64_t number)
      : problem(problem), number(number) {
    const Window window = problem.window(number);
    const Bits* entries = problem.entries<Bits>(number, window);
    first = reinterpret_cast<uintptr_t>(entries) % kVectorBytes / sizeof(Bits);
    origin = entries - first;
    end = first + window.length;
    first_vector = first != 0;
    vectors = max(end / kVectorLength, first_vector) - first_vector;
    winners = min(problem.k, window.length);
    index_of_origin = window.begin - static_cast<int32_t>(first);
    spread = __clz(end | kVectorLength);
  }

  JAX_TOPK_DEVICE uint32_t length() const { return end - first; }
  JAX_TOPK_DEVICE bool has_vector(uint32_t vector) const { return vector - first_vector < vectors; }
  JAX_TOPK_DEVICE const uint4* address_of(uint32_t vector) const {
    return reinterpret_cast<const uint4*>(origin) + vector;
  }

  JAX_TOPK_DEVICE KeyIndex item(uint32_t bits, uint32_t position) const {
    return make_item(problem.codec.template key<Bits>(bits), position << spread);
  }
  JAX_TOPK_DEVICE uint32_t position(KeyIndex item) const { return index_of(item) >> spread; }

  JAX_TOPK_DEVICE void write(uint32_t place, uint32_t bits, uint32_t position) const {
    (static_cast<Bits*>(problem.values) + number * problem.k)[place] = static_cast<Bits>(bits);
    (problem.indices + number * problem.k)[place] = position + index_of_origin;
  }
  JAX_TOPK_DEVICE void write(uint32_t place, KeyIndex item) const {
    write(place, problem.codec.template bits<Bits>(key_of(item)), position(item));
  }
  // Shared among the `threads` threads of which this is number `thread`.
  JAX_TOPK_DEVICE void pad(uint32_t thread, uint32_t threads) const {
    problem.pad<Bits>(number, winners + thread, threads);
  }

  // Shows the first threads of a block the entries before and after the whole vectors.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each_edge(Visit visit) const {
    if (threadIdx.x >= 2 * kVectorLength) return;
    const uint32_t head = first_vector * kVectorLength;
    const uint32_t position = threadIdx.x + (threadIdx.x < head ? 0 : vectors * kVectorLength);
    if (position >= first && position < end) visit(__ldg(origin + position), position);
  }

  // Shows each item to one thread of the `blocks` blocks that share the row.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit, uint32_t block = 0, uint32_t blocks = 1) const {
    if (block == 0) {
      for_each_edge([&](uint32_t bits, uint32_t position) { visit(item(bits, position)); });
    }
    const uint32_t end_vector = first_vector + vectors, stride = blocks * blockDim.x;
    uint32_t vector = first_vector + block * blockDim.x + threadIdx.x;
    uint4 next = vector < end_vector ? __ldg(address_of(vector)) : uint4{};
#pragma unroll 1
    for (; vector < end_vector; vector += stride) {
      const auto entries = Vector<Bits>::of(next);
      if (vector + stride < end_vector) next = __ldg(address_of(vector + stride));
#pragma unroll
      for (uint32_t place = 0; place < kVectorLength; ++place) {
        visit(item(entries[place], vector * kVectorLength + place));
      }
    }
  }
};

// Items in memory, with the same `for_each`. Global memory needs several loads in flight.
template <int kInFlight>
struct ItemList {
  const KeyIndex* items;
  uint32_t count;

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
      KeyIndex loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * blockDim.x < count) loaded[i] = items[first + i * blockDim.x];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * blockDim.x < count) visit(loaded[i]);
      }
    }
  }
};

using SharedList = ItemList<1>;
using GlobalList = ItemList<4>;

}  // namespace jax_topk
