// A cluster's read of a row, and the candidates that it leaves in the blocks' shared memory.
#pragma once

#include "collectives/cluster.cuh"
#include "select/filter.cuh"

namespace jax_topk {

// Calls `visit(entries, first_position)` for whole vectors, and `visit_edge(bits, position)` else.
template <typename Bits, typename Visit, typename VisitEdge>
JAX_TOPK_DEVICE void for_each_vector(const Row<Bits>& row, Cluster cluster, Visit visit,
                                     VisitEdge visit_edge) {
  TileReader<Bits> reader(row, cluster.block, cluster.blocks);
  if (cluster.is_leader()) row.for_each_edge(visit_edge);
  reader.for_each([&](const Tile<Bits>& tile) {
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
      const uint32_t vector = tile.vector(depth);
      if (row.has_vector(vector)) visit(tile.entries[depth], vector * row.kVectorLength);
    }
  });
}

// Calls `visit(bits, position)` for each entry.
template <typename Bits, typename Visit>
JAX_TOPK_DEVICE void for_each_entry(const Row<Bits>& row, Cluster cluster, Visit visit) {
  const auto visit_vector = [&](const Vector<Bits>& entries, uint32_t first) {
#pragma unroll
    for (int place = 0; place < entries.kLength; ++place) visit(entries[place], first + place);
  };
  for_each_vector(row, cluster, visit_vector, visit);
}

// Candidates are stored as bits and position: most entries never need their item.
template <typename Bits>
JAX_TOPK_DEVICE void collect(const Row<Bits>& row, TileReader<Bits>& reader, Cluster cluster,
                             KeyIndex cutoff, GrowingList list) {
  const auto pack = [](uint32_t bits, uint32_t position) { return make_item(bits, position); };
  const VectorTest<Bits> test(row, cutoff);
  reader.for_each(
      [&](const Tile<Bits>& tile) { tile.append(tile.passing(row, test), list, pack); });
  if (cluster.is_leader()) append_edges(row, cutoff, list, pack);
}

// Appends the other blocks' lists to this one's; an equal share of the threads copies from each.
// `of_lane` is the length of the list in the block that is this lane's number after this one.
JAX_TOPK_DEVICE void fetch_from_cluster(KeyIndex* items, Cluster cluster, uint32_t of_lane) {
  const uint32_t share = blockDim.x >> (__ffs(cluster.blocks) - 1), step = threadIdx.x / share;
  const uint32_t count = __shfl_sync(kAllLanes, of_lane, step), block = cluster.after(step);
  KeyIndex* to = items + __shfl_sync(kAllLanes, warp_inclusive_sum(of_lane), step) - count;
  if (step == 0) return;
#pragma unroll 1
  for (uint32_t first = threadIdx.x - step * share; first < count; first += 4 * share) {
    KeyIndex fetched[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fetched[i] = read_from_block(items + min(first + i * share, count - 1), block);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i * share < count) to[first + i * share] = fetched[i];
    }
  }
}

template <typename Bits>
JAX_TOPK_DEVICE KeyIndex item_of_collected(const Row<Bits>& row, KeyIndex stored) {
  return row.item(key_of(stored), index_of(stored));
}

}  // namespace jax_topk
