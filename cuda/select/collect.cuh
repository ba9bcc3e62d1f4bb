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
  constexpr int kInFlight = 6;
#pragma unroll 1
  for (uint32_t first = threadIdx.x - step * share; first < count; first += kInFlight * share) {
    KeyIndex fetched[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * share < count) fetched[i] = read_from_block(items + first + i * share, block);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * share < count) to[first + i * share] = fetched[i];
    }
  }
}

// What a read of the row left in the blocks' shared memory.
struct Collected {
  uint32_t of_lane;  // As `fetch_from_cluster` takes it.
  uint32_t count;
  bool is_usable;  // There are enough of them, and they all fit one block.
};

JAX_TOPK_DEVICE Collected count_candidates(GrowingList list, Cluster cluster, uint32_t winners) {
  cluster.sync();
  uint32_t of_lane = 0, count = *list.count;
  if (cluster.blocks > 1) {
    if (lane_id() < cluster.blocks) of_lane = read_from_block(list.count, cluster.after(lane_id()));
    count = warp_sum(of_lane);
  }
  return {of_lane, count, count >= winners && count <= list.capacity};
}

// Gives the first `takers` blocks all candidates, and tells whether this is one.
JAX_TOPK_DEVICE bool hand_over(KeyIndex* items, Cluster cluster, uint32_t of_lane,
                               uint32_t takers) {
  if (cluster.blocks == 1) return true;
  if (cluster.block < takers) fetch_from_cluster(items, cluster, of_lane);
  cluster.sync();
  return cluster.block < takers;
}

template <typename Bits>
JAX_TOPK_DEVICE KeyIndex item_of_collected(const Row<Bits>& row, KeyIndex stored) {
  return row.item(key_of(stored), index_of(stored));
}

}  // namespace jax_topk
