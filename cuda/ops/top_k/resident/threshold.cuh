// Radix selection among keys in registers, by a block or by the blocks of a cluster.
#pragma once

#include "collectives/lane_keys.cuh"
#include "ops/top_k/resident/search.cuh"

namespace jax_topk {

// One warp compares this many keys sooner than a round counts them.
constexpr uint32_t kMostListedTies = 32;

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
      nearest = lesser(nearest, lane.keys[first + i] - threshold.first);
    }
    if (nearest > span) continue;
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) count += lane.keys[first + i] - threshold.first <= span;
    uint32_t* slot =
        list + threshold.earlier_ties + atomicAdd(&ResidentScratch::get().listed, count);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (lane.keys[first + i] - threshold.first <= span) *slot++ = lane.keys[first + i];
    }
  }
}

// Narrows the listed ties to one key: a lane for each counts those that are better.
JAX_TOPK_DEVICE void settle_ties(Threshold threshold, const uint32_t* list, Team team,
                                 TeamCount* totals) {
  TeamCount listed[1];  // One block has filled each place, so the sum is the key.
  const bool has_tie = lane_id() < threshold.ties;
  sum_over_team(team, list + lane_id(), has_tie, totals, listed);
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
  if (lane_id() == 0) ResidentScratch::get().threshold = threshold;
}

// A round for each digit, from the top, until the winners end where a bin does, or so few keys are
// left that they can be compared. Each round has bins of its own, all zero at first, since other
// blocks may still be reading the last round's.
template <typename Bits, int kEntries>
JAX_TOPK_DEVICE Threshold find_threshold(const LaneKeys<Bits, kEntries>& lane, bool has_keys,
                                         uint32_t winners, const ResidentPlan& plan, Team team,
                                         uint32_t* bins) {
  ResidentScratch& scratch = ResidentScratch::get();
  const int digit_bits = plan.digit_bits;
  if (threadIdx.x == 0) scratch.listed = 0;
  Threshold threshold{0, lane.kWorst, ~0u, winners, 0, 0};
  const uint32_t stretches = (1u << digit_bits) / kStretchBins;
  const bool searches = team.blocks > 1 || warp_id() == 0;
  int bits_left = 8 * sizeof(Bits);
#pragma unroll 1
  for (int round = 0; bits_left > 0 && threshold.splits_ties(); ++round) {
    auto* totals = reinterpret_cast<TeamCount*>(bins + round_bin_words(digit_bits));
    if (threshold.ties <= kMostListedTies) {
      if (has_keys) list_ties(lane, threshold, bins);
      team.publish();
      if (searches) settle_ties(threshold, bins, team, totals);
      __syncthreads();
      return scratch.threshold;
    }
    const int shift = greater(0, bits_left - digit_bits);
    if (has_keys) {
      // Keys outside the range go to a bin after the last, which costs less than a branch.
      const uint32_t outside = round ? 1u << bits_left : ~0u;
#pragma unroll
      for (const uint32_t key : lane.keys) {
        atomicAdd(bins + (lesser(key - threshold.first, outside) >> shift), 1u);
      }
    }
    __syncthreads();
    sum_stretches(bins, stretches, scratch.stretch_sums[round]);
    team.publish();
    if (searches)
      narrow(threshold, bins, scratch.stretch_sums[round], stretches, shift, team, totals);
    __syncthreads();
    threshold = scratch.threshold;
    bits_left = shift;
    bins += plan.round_words;
  }
  return threshold;
}

}  // namespace jax_topk
