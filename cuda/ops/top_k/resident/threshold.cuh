// RadixSelect, specialised for bare keys in registers. With the general one, the kernel takes
// 1.8 to 3 times as long on an H100.
#pragma once

#include "collectives/lane_keys.cuh"
#include "ops/top_k/resident/search.cuh"

namespace jax_topk {

// A lane for each: a warp compares them sooner than a round counts them.
constexpr uint32_t kMaxListedTies = 32;

// Lists this block's ties, after the places of the earlier blocks' ones.
template <typename Bits, int kEntries>
JAX_TOPK_DEVICE void list_ties(const LaneKeys<Bits, kEntries>& lane, const Threshold& threshold,
                               uint32_t* list) {
  constexpr int kAtOnce = 8;
  const uint32_t span = threshold.last - threshold.first;
#pragma unroll
  for (int first = 0; first < kEntries; first += kAtOnce) {
    uint32_t nearest = ~0u;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      nearest = min(nearest, lane.keys[first + i] - threshold.first);
    }
    if (nearest > span) continue;
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) count += lane.keys[first + i] - threshold.first <= span;
    uint32_t* slot =
        list + threshold.earlier_ties + atomicAdd(&shared<ResidentStorage>().listed, count);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (lane.keys[first + i] - threshold.first <= span) *slot++ = lane.keys[first + i];
    }
  }
}

// Narrows the listed ties to one key: a lane for each counts those that are better.
JAX_TOPK_DEVICE void settle_ties(Threshold threshold, const uint32_t* list, Cluster cluster,
                                 ClusterCount* totals) {
  ClusterCount listed[1];  // One block has filled each place, so the sum is the key.
  const bool has_tie = lane_id() < threshold.ties;
  sum_for_lanes(cluster, list, threshold.ties, totals, listed);
  if (warp_id() > 0) return;
  const uint32_t key = listed[0].all;
  uint32_t better = 0;
#pragma unroll 1
  for (uint32_t i = 0; i < threshold.ties; ++i) better += __shfl_sync(kAllLanes, key, i) < key;
  const uint32_t last = warp_max(has_tie && better < threshold.ties_wanted ? key : 0);
  const uint32_t sure = __ballot_sync(kAllLanes, has_tie && key < last);
  const uint32_t ties = __ballot_sync(kAllLanes, has_tie && key == last);
  const uint32_t earlier = __ballot_sync(kAllLanes, lane_id() < threshold.earlier_ties);
  threshold.first = threshold.last = last;
  threshold.ties = __popc(ties);
  threshold.ties_wanted -= __popc(sure);
  threshold.earlier_sure += __popc(sure & earlier);
  threshold.earlier_ties = __popc(ties & earlier);
  if (lane_id() == 0) shared<ResidentStorage>().threshold = threshold;
}

// A round for each digit, from the top, until the winners end where a bin does, or so few keys are
// left that they can be compared. Each round has bins of its own, all zero at first, since other
// blocks may still be reading the last round's.
template <typename Bits, int kEntries>
JAX_TOPK_DEVICE Threshold find_threshold(const LaneKeys<Bits, kEntries>& lane, bool has_keys,
                                         uint32_t winners, const ResidentPlan& plan,
                                         Cluster cluster) {
  auto& storage = shared<ResidentStorage>();
  const int digit_bits = plan.digit_bits;
  if (threadIdx.x == 0) storage.listed = 0;
  Threshold threshold{0, lane.kWorst, ~0u, winners, 0, 0};
  const uint32_t stretches = (1u << digit_bits) / kStretchBins;
  const bool searches = cluster.blocks > 1 || warp_id() == 0;
  int bits_left = 8 * sizeof(Bits);
#pragma unroll 1
  for (int round = 0; bits_left > 0 && threshold.splits_ties(); ++round) {
    uint32_t* bins = plan.bins.data() + round * round_bins(digit_bits);
    ClusterCount* totals = plan.totals.data() + round * kRoundTotals;
    if (threshold.ties <= kMaxListedTies) {
      if (has_keys) list_ties(lane, threshold, bins);
      cluster.sync();
      if (searches) settle_ties(threshold, bins, cluster, totals);
      __syncthreads();
      return storage.threshold;
    }
    const int shift = max(0, bits_left - digit_bits);
    if (has_keys) {
      // Keys outside the range go to a bin after the last, which costs less than a branch.
      const uint32_t outside = round ? 1u << bits_left : ~0u;
#pragma unroll
      for (const uint32_t key : lane.keys) {
        atomicAdd(bins + (min(key - threshold.first, outside) >> shift), 1u);
      }
    }
    __syncthreads();
    sum_stretches(bins, stretches, storage.stretch_pairs[round]);
    cluster.sync();
    if (searches)
      narrow(threshold, bins, storage.stretch_pairs[round], stretches, shift, cluster, totals);
    __syncthreads();
    threshold = storage.threshold;
    bits_left = shift;
  }
  return threshold;
}

}  // namespace jax_topk
