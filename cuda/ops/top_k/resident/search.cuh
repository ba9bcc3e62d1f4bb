// Finds the bin of the last winner in the histograms of a block or of a cluster.
#pragma once

#include "collectives/cluster_reduce.cuh"
#include "ops/top_k/plan.cuh"

namespace jax_topk {

// Keys under `first` win, and so do the earliest `ties_wanted` of those from `first` to `last`.
struct Threshold {
  uint32_t first, last;
  uint32_t ties, ties_wanted;
  uint32_t earlier_sure, earlier_ties;  // How many of each kind the cluster's earlier blocks hold.

  JAX_TOPK_DEVICE bool splits_ties() const { return ties_wanted < ties; }
};

// The bins are summed in stretches, so that a warp can find one bin among 2048 in two steps.
constexpr int kStretchBins = 32;
static_assert(kMaxBlockThreads * kResidentLaneEntries <= UINT16_MAX,
              "a block's counts must fit half a word");

constexpr int kMaxRounds = 4;
constexpr int kRoundTotals = 3 * 32;  // Two stretches and a bin for each lane.

// A spare bin follows the real ones, for keys that take no part.
JAX_TOPK_HOST_DEVICE int round_bins(int digit_bits) { return (1 << digit_bits) + 4; }

struct ResidentStorage {
  uint32_t stretch_pairs[kMaxRounds][32];  // Two sums to a word, which halves a cluster's reads.
  ScanStorage scans[2];
  Threshold threshold;
  uint32_t listed;
};

// Gives each lane the cluster's sum of one of the first `count` words, or of each half of it.
// `totals` starts as zeros.
template <int kEach>
JAX_TOPK_DEVICE void sum_for_lanes(Cluster cluster, const uint32_t* words, uint32_t count,
                                   ClusterCount* totals, ClusterCount (&counts)[kEach]) {
  const auto part = [](uint32_t word, int i) {
    return kEach == 1 ? word : word >> 16 * i & 0xFFFF;
  };
  if (cluster.blocks == 1) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      counts[i] = {lane_id() < count ? part(words[lane_id()], i) : 0, 0};
    return;
  }
  sum_histograms<32>(cluster, words, count, [&](uint32_t lane, uint32_t word, uint32_t block) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      atomicAdd(&totals[32 * i + lane].all, part(word, i));
      if (block < cluster.block) atomicAdd(&totals[32 * i + lane].earlier, part(word, i));
    }
  });
#pragma unroll
  for (int i = 0; i < kEach; ++i) counts[i] = totals[32 * i + lane_id()];
}

// A warp's counts are in lane order. Moves those that win whole to the sure side, and returns how
// many they are.
template <int kEach>
JAX_TOPK_DEVICE uint32_t pass_winners(const ClusterCount (&counts)[kEach], Threshold& threshold) {
  uint32_t own = 0, passed = 0;
#pragma unroll
  for (const ClusterCount& count : counts) own += count.all;
  uint32_t through = warp_inclusive_sum(own) - own;
  ClusterCount sure{};
#pragma unroll
  for (const ClusterCount& count : counts) {
    through += count.all;
    if (through < threshold.ties_wanted)
      sure.all += count.all, sure.earlier += count.earlier, ++passed;
  }
  threshold.ties_wanted -= warp_sum(sure.all);
  threshold.earlier_sure += warp_sum(sure.earlier);
  return warp_sum(passed);
}

// Searches the cluster's histograms: first the sums of their stretches, then one stretch.
JAX_TOPK_DEVICE void narrow(Threshold threshold, const uint32_t* bins,
                            const uint32_t* stretch_pairs, uint32_t stretches, int shift,
                            Cluster cluster, ClusterCount* totals) {
  ClusterCount sums[2], counts[1];
  sum_for_lanes(cluster, stretch_pairs, stretches / 2, totals, sums);
  const uint32_t first_bin = kStretchBins * pass_winners(sums, threshold);
  sum_for_lanes(cluster, bins + first_bin, kStretchBins, totals + 64, counts);
  if (warp_id() > 0) return;
  if (pass_winners(counts, threshold) != lane_id()) return;
  threshold.first += (first_bin + lane_id()) << shift;
  threshold.last = threshold.first + ((1u << shift) - 1);
  threshold.ties = counts[0].all;
  threshold.earlier_ties = counts[0].earlier;
  shared<ResidentStorage>().threshold = threshold;
}

JAX_TOPK_DEVICE void sum_stretches(const uint32_t* bins, uint32_t stretches, uint32_t* pairs) {
  // Each lane reads eight bins, in an order that spreads banks.
  constexpr uint32_t kLanes = kStretchBins / 8;
#pragma unroll 1
  for (uint32_t part = threadIdx.x; part < stretches * kLanes; part += blockDim.x) {
    const uint4 a = reinterpret_cast<const uint4*>(bins)[2 * part + lane_id() / 4 % 2];
    const uint4 b = reinterpret_cast<const uint4*>(bins)[2 * part + 1 - lane_id() / 4 % 2];
    const uint32_t own = a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
    const uint32_t sum = group_prefix_sum(own, kLanes).total;
    if (part % kLanes == 0) reinterpret_cast<uint16_t*>(pairs)[part / kLanes] = sum;
  }
}

}  // namespace jax_topk
