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

// Of two adjacent lanes' vectors, the even lane takes the first halves and the odd one the second.
template <typename Bits>
JAX_TOPK_DEVICE Vector<Bits> exchange_halves(Vector<Bits> entries) {
  const bool is_odd = lane_id() % 2;
#pragma unroll
  for (int w = 0; w < 2; ++w) {
    uint32_t &first = entries.words[w], &second = entries.words[2 + w];
    const uint32_t received = __shfl_xor_sync(kAllLanes, is_odd ? first : second, 1);
    first = is_odd ? received : first, second = is_odd ? second : received;
  }
  return entries;
}

// Where position 0 of a row lies in `result`.
template <typename Out, typename Bits>
JAX_TOPK_DEVICE Out* origin_in(Out* result, const Row<Bits>& row) {
  return result + row.number * row.problem.n + row.index_of_origin;
}

// Writes `make(bits, position)` for each entry of the row's window, as one of so many `blocks`.
template <typename Out, typename Bits, typename Make>
JAX_TOPK_DEVICE void rewrite(const Row<Bits>& row, uint32_t block, uint32_t blocks, Out* result,
                             Make make) {
  // If a vector's results need two stores, each would fill only half of every 32-byte sector.
  constexpr uint32_t kLength = Vector<Bits>::kLength, kRuns = sizeof(Out) > sizeof(Bits) ? 2 : 1;
  constexpr uint32_t kRunLength = kLength / kRuns;
  using Run = Pack<Out, kRunLength>;
  Out* origin = origin_in(result, row);
  const bool is_aligned = Run::is_aligned(origin);
  TileReader<Bits> reader(row, block, blocks);
  if (block == 0)
    row.for_each_edge([&](uint32_t bits, uint32_t at) { origin[at] = make(bits, at); });
  reader.for_each([&](const Tile<Bits>& tile) {
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
      const auto entries = kRuns == 2 ? exchange_halves(tile.entries[depth]) : tile.entries[depth];
#pragma unroll
      for (uint32_t i = 0; i < kRuns; ++i) {
        const uint32_t vector = tile.vector(depth) / kRuns * kRuns + i;
        if (!row.has_vector(vector)) continue;
        const uint32_t first = vector * kLength + lane_id() % kRuns * kRunLength;
        Run run;
#pragma unroll
        for (uint32_t place = 0; place < kRunLength; ++place)
          run.elements[place] = make(entries[i * kRunLength + place], first + place);
        run.store(origin + first, is_aligned);
      }
    }
  });
}

// Writes `value(item)` for the entries of the window that `is_kept(item)`, and `dropped` for the
// rest. All that are kept are among the candidates; if those are listed, the row is not read again.
template <typename Out, typename Bits, typename MaxSum, typename IsKept, typename Value>
JAX_TOPK_DEVICE void write_kept(const Row<Bits>& row, Cluster cluster,
                                const Candidates<Bits, MaxSum>& candidates, Out* result,
                                Out dropped, IsKept is_kept, Value value) {
  if (candidates.is_listed()) {
    Out* origin = origin_in(result, row);
    fill(origin + row.first, row.length(), dropped, cluster);
    if (cluster.blocks > 1) __threadfence();  // The cluster's barrier orders only shared memory.
    cluster.sync();
    candidates.own_list().for_each([&](KeyIndex item) {
      if (is_kept(item)) origin[row.position(item)] = value(item);
    });
  } else {
    cluster.start_leaving();
    rewrite(row, cluster.block, cluster.blocks, result, [&](uint32_t bits, uint32_t position) {
      const KeyIndex item = row.item(bits, position);
      return is_kept(item) ? value(item) : dropped;
    });
    cluster.finish_leaving();
  }
}

}  // namespace jax_topk
