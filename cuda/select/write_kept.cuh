// Writes a result that is shaped like the operand.
#pragma once

#include "select/candidates.cuh"

namespace jax_topk {

// Shared among a cluster.
template <typename Out>
JAX_TOPK_DEVICE void fill(Out* elements, uint32_t count, Out value, Cluster cluster) {
  constexpr uint32_t kLength = kVectorBytes / sizeof(Out);
  using Run = Pack<Out, kLength>;
  const uint32_t head =
      min<uint32_t>(count, -reinterpret_cast<uintptr_t>(elements) % kVectorBytes / sizeof(Out));
  const uint32_t runs = (count - head) / kLength, tail = head + runs * kLength;
  const uint32_t thread = cluster.block * blockDim.x + threadIdx.x;
  if (thread < head) elements[thread] = value;
  if (thread < count - tail) elements[tail + thread] = value;
#pragma unroll 1
  for (uint32_t i = thread; i < runs; i += cluster.blocks * blockDim.x)
    reinterpret_cast<Run*>(elements + head)[i] = Run::of(value);
}

// Writes `make(bits, position)` at `origin[position]`, for each entry of the row's window.
template <typename Out, typename Bits, typename Make>
JAX_TOPK_DEVICE void rewrite(const Row<Bits>& row, Cluster cluster, Out* origin, Make make) {
  constexpr int kLength = Vector<Bits>::kLength;
  using Run = Pack<Out, kLength>;
  const bool is_aligned = Run::is_aligned(origin);
  const auto write_vector = [&](const Vector<Bits>& entries, uint32_t first) {
    Run run;
#pragma unroll
    for (int place = 0; place < kLength; ++place)
      run.elements[place] = make(entries[place], first + place);
    run.store(origin + first, is_aligned);
  };
  const LeanTileReader<Bits> reader{row, cluster.block, cluster.blocks, Direction::kBackward};
  for_each_vector(row, cluster, reader, write_vector, [&](uint32_t bits, uint32_t position) {
    origin[position] = make(bits, position);
  });
}

// Writes `value(item)` for the entries of the window that `is_kept(item)`, and `dropped` for the
// rest. All that are kept are among the candidates; if those are listed, the row is not read again.
template <typename Out, typename Bits, typename MaxSum, typename IsKept, typename Value>
JAX_TOPK_DEVICE void write_kept(const Row<Bits>& row, Cluster cluster,
                                const Candidates<Bits, MaxSum>& candidates, Out* result,
                                Out dropped, IsKept is_kept, Value value) {
  Out* origin = result + row.number * row.problem.n + row.index_of_origin;
  if (candidates.is_listed()) {
    fill(origin + row.first, row.length(), dropped, cluster);
    if (cluster.blocks > 1) __threadfence();  // The cluster's barrier orders only shared memory.
    cluster.sync();
    candidates.own_list().for_each([&](KeyIndex item) {
      if (is_kept(item)) origin[row.position(item)] = value(item);
    });
  } else {
    cluster.start_leaving();
    rewrite(row, cluster, origin, [&](uint32_t bits, uint32_t position) {
      const KeyIndex item = row.item(bits, position);
      return is_kept(item) ? value(item) : dropped;
    });
    cluster.finish_leaving();
  }
}

}  // namespace jax_topk
