// Reductions over all threads of a cluster. Sums are of integers, so their order cannot matter.
#pragma once

#include "collectives/cluster.cuh"
#include "common/key_index.h"

namespace jax_topk {

JAX_TOPK_DEVICE void shared_atomic_add(uint32_t* sum, uint32_t value) { atomicAdd(sum, value); }

// By halves: in shared memory, a 64-bit atomic is a loop.
JAX_TOPK_DEVICE void shared_atomic_add(uint64_t* sum, uint64_t value) {
  auto* halves = reinterpret_cast<uint32_t*>(sum);
  const uint32_t low = value, high = (value >> 32) + (atomicAdd(halves, low) > ~low);
  if (high) atomicAdd(halves + 1, high);
}

// Sums the first `count` of every block's `bins`, after a `sync`: `add(bin, weight, block)` must
// add atomically to this block's totals. Warps read different blocks, since one warp that read them
// all would take a third of a short kernel's time. It ends with a barrier.
template <int kBins, typename Sum, typename Add>
JAX_TOPK_DEVICE void sum_histograms(Cluster cluster, const Sum* bins, uint32_t count, Add add) {
  constexpr int kInFlight = kBins > 32 ? 4 : 1;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < cluster.blocks * kBins;
       first += kInFlight * blockDim.x) {
    Sum weights[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t place = first + i * blockDim.x, bin = place % kBins, block = place / kBins;
      if (block < cluster.blocks && bin < count) weights[i] = read_from_block(bins + bin, block);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t place = first + i * blockDim.x;
      if (weights[i]) add(place % kBins, weights[i], place / kBins);
    }
  }
  __syncthreads();
}

// The range of some keys, and their total weight.
struct Summary {
  MinMax keys;
  uint64_t weight = 0;
};

// It starts as zeros and serves once, since other blocks may go on reading it.
struct alignas(16) SummaryStorage {
  uint32_t inverted_min, max;
  uint64_t weight;
};

JAX_TOPK_DEVICE Summary summarize(Cluster cluster, Summary own, SummaryStorage& storage) {
  own = {{warp_min(own.keys.min), warp_max(own.keys.max)}, warp_wide_sum(own.weight)};
  if (lane_id() == 0) {
    atomicMax(&storage.inverted_min, ~own.keys.min);
    atomicMax(&storage.max, own.keys.max);
    shared_atomic_add(&storage.weight, own.weight);
  }
  cluster.sync();
  SummaryStorage read{};
  if (lane_id() < cluster.blocks) {
    read = {cluster.read(&storage.inverted_min, lane_id()), cluster.read(&storage.max, lane_id()),
            cluster.read(&storage.weight, lane_id())};
  }
  return {{~warp_max(read.inverted_min), warp_max(read.max)}, warp_wide_sum(read.weight)};
}

JAX_TOPK_DEVICE KeyIndex warp_best(KeyIndex item) {
  const uint32_t key = warp_min(key_of(item));
  return make_item(key, warp_min(key_of(item) == key ? index_of(item) : ~0u));
}

using WarpResults = uint64_t[32];

// Combines a lane's share of every warp's result, after a `sync`, into `value`.
template <typename Combine>
JAX_TOPK_DEVICE uint64_t gather_warps(Cluster cluster, const WarpResults& storage, uint64_t value,
                                      Combine combine) {
  for (uint32_t i = lane_id(); i < cluster.blocks * warp_count(); i += 32) {
    const uint32_t warp = i >> (__ffs(cluster.blocks) - 1);
    value = combine(value, cluster.read(storage + warp, i & (cluster.blocks - 1)));
  }
  return value;
}

JAX_TOPK_DEVICE KeyIndex best_of_warps(Cluster cluster, const WarpResults& storage) {
  const auto better = [](KeyIndex a, KeyIndex b) { return min(a, b); };
  return warp_best(gather_warps(cluster, storage, kWorstItem, better));
}

JAX_TOPK_DEVICE void share_with_cluster(Cluster cluster, uint64_t of_warp, WarpResults& storage) {
  if (lane_id() == 0) storage[warp_id()] = of_warp;
  cluster.sync();
}

// These two may use their storage again after the cluster's next barrier.
JAX_TOPK_DEVICE KeyIndex cluster_best(Cluster cluster, KeyIndex own, WarpResults& storage) {
  share_with_cluster(cluster, warp_best(own), storage);
  return best_of_warps(cluster, storage);
}

JAX_TOPK_DEVICE uint64_t cluster_sum(Cluster cluster, uint64_t own, WarpResults& storage) {
  share_with_cluster(cluster, warp_wide_sum(own), storage);
  return warp_wide_sum(
      gather_warps(cluster, storage, 0, [](uint64_t a, uint64_t b) { return a + b; }));
}

// The leader's first warp calls `use` with the best of all threads' items. Then the blocks may
// exit.
template <typename Use>
JAX_TOPK_DEVICE void finish_with_best(Cluster cluster, KeyIndex best, WarpResults& storage,
                                      Use use) {
  share_with_cluster(cluster, warp_best(best), storage);
  if (cluster.is_leader() && warp_id() == 0) use(best_of_warps(cluster, storage));
  cluster.start_leaving();
  cluster.finish_leaving();
}

}  // namespace jax_topk
