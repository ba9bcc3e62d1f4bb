// Radix selection among keys in registers, by a block or by the blocks of a cluster.
#pragma once

#include "pieces/lane_keys.cuh"
#include "pieces/team.cuh"
#include "top_k_plan.h"

namespace jax_topk {

// Keys under `first` win, and so do the earliest `ties_wanted` of those from `first` to `last`.
struct Threshold {
  uint32_t first, last;
  uint32_t ties, ties_wanted;
  uint32_t earlier_sure, earlier_ties;  // How many of each kind the team's earlier blocks hold.

  JAX_TOPK_DEVICE bool splits_ties() const { return ties_wanted < ties; }
};

// The bins are summed in stretches, so that a warp can find one bin among 2048 in two steps.
constexpr int kStretchBins = 32;
static_assert(1024 * kResidentLaneEntries <= UINT16_MAX, "a block's counts must fit half a word");

constexpr uint32_t kSettled = ~0u;

struct ResidentScratch {
  uint16_t stretch_sums[kMostResidentRounds][64];
  uint32_t sums[2][32];
  Threshold threshold;
  uint32_t listed;

  JAX_TOPK_DEVICE static ResidentScratch& get() {
    return *reinterpret_cast<ResidentScratch*>(shared_memory());
  }
};
static_assert(sizeof(ResidentScratch) <= kBlockScratchBytes);

// A count summed over a team: all of it, and the blocks before this one.
struct TeamCount {
  uint32_t all = 0, earlier = 0;

  JAX_TOPK_DEVICE void add(uint32_t count, bool is_earlier) {
    all += count;
    if (is_earlier) earlier += count;
  }
};

// A warp's counts are in lane order. Moves those that win whole to the sure side, and returns how
// many they are.
template <int kEach>
JAX_TOPK_DEVICE uint32_t pass_winners(const TeamCount (&counts)[kEach], Threshold& threshold) {
  uint32_t own = 0, passed = 0;
#pragma unroll
  for (const TeamCount& count : counts) own += count.all;
  uint32_t through = warp_inclusive_sum(own) - own;
  TeamCount sure;
#pragma unroll
  for (const TeamCount& count : counts) {
    through += count.all;
    if (through < threshold.ties_wanted)
      sure.all += count.all, sure.earlier += count.earlier, ++passed;
  }
  threshold.ties_wanted -= warp_sum(sure.all);
  threshold.earlier_sure += warp_sum(sure.earlier);
  return warp_sum(passed);
}

// One warp reads every block's histogram: first the sums of its stretches, then one stretch.
JAX_TOPK_DEVICE void narrow(Threshold threshold, uint32_t* bins, uint16_t* stretch_sums,
                            uint32_t stretches, int shift, Team team) {
  TeamCount sums[2], counts[1];
  if (2 * lane_id() < stretches) {
    team.read_all(reinterpret_cast<uint32_t*>(stretch_sums) + lane_id(),
                  [&](uint32_t pair, bool is_earlier) {
                    sums[0].add(pair & 0xFFFF, is_earlier);
                    sums[1].add(pair >> 16, is_earlier);
                  });
  }
  const uint32_t digit = kStretchBins * pass_winners(sums, threshold) + lane_id();
  team.read_all(bins + digit,
                [&](uint32_t count, bool is_earlier) { counts[0].add(count, is_earlier); });
  if (pass_winners(counts, threshold) != lane_id()) return;
  threshold.first += digit << shift;
  threshold.last = threshold.first + ((1u << shift) - 1);
  threshold.ties = counts[0].all;
  threshold.earlier_ties = counts[0].earlier;
  ResidentScratch::get().threshold = threshold;
}

JAX_TOPK_DEVICE void sum_stretches(const uint32_t* bins, uint32_t stretches, uint16_t* sums) {
  constexpr uint32_t kLanes =
      kStretchBins / 8;  // Each reads eight bins, in an order that spreads banks.
#pragma unroll 1
  for (uint32_t part = threadIdx.x; part < stretches * kLanes; part += blockDim.x) {
    const uint4 a = reinterpret_cast<const uint4*>(bins)[2 * part + lane_id() / 4 % 2];
    const uint4 b = reinterpret_cast<const uint4*>(bins)[2 * part + 1 - lane_id() / 4 % 2];
    const uint32_t own = a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
    const uint32_t sum = group_prefix_sum(own, kLanes).total;
    if (part % kLanes == 0) sums[part / kLanes] = sum;
  }
}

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
    uint32_t* slot = list + threshold.earlier_ties + atomicAdd(&ResidentScratch::get().listed, count);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (lane.keys[first + i] - threshold.first <= span) *slot++ = lane.keys[first + i];
    }
  }
}

// Narrows a few listed ties to one key: a thread for each counts those that are better.
JAX_TOPK_DEVICE void settle_ties(Threshold threshold, uint32_t* list, uint32_t* spare, Team team) {
  const bool has_tie = threadIdx.x < threshold.ties;
  uint32_t key = 0;
  if (has_tie) team.read_all(list + threadIdx.x, [&](uint32_t listed, bool) { key |= listed; });
  if (team.blocks > 1) {
    if (has_tie) spare[threadIdx.x] = key;
    list = spare;
    __syncthreads();
  }
  if (!has_tie) return;
  uint32_t better = 0, reached = 0;
  const auto count = [&](uint32_t first, uint32_t end) {
#pragma unroll 4
    for (uint32_t i = first; i < end; ++i) better += list[i] < key, reached += list[i] <= key;
  };
  count(0, threshold.earlier_ties);
  const uint32_t earlier_better = better, earlier_reached = reached;
  count(threshold.earlier_ties, threshold.ties);
  if (better >= threshold.ties_wanted || reached < threshold.ties_wanted) return;
  if (atomicExch(&ResidentScratch::get().listed, kSettled) == kSettled) return;  // An equal key did.
  ResidentScratch::get().threshold = {key,
                                      key,
                                      reached - better,
                                      threshold.ties_wanted - better,
                                      threshold.earlier_sure + earlier_better,
                                      earlier_reached - earlier_better};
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
  int bits_left = 8 * sizeof(Bits);
#pragma unroll 1
  for (int round = 0; bits_left > 0 && threshold.splits_ties(); ++round) {
    if (threshold.ties <= plan.most_listed_ties) {
      if (has_keys) list_ties(lane, threshold, bins);
      team.publish();
      settle_ties(threshold, bins, bins + plan.most_listed_ties, team);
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
    if (warp_id() == 0)
      narrow(threshold, bins, scratch.stretch_sums[round], stretches, shift, team);
    __syncthreads();
    threshold = scratch.threshold;
    bits_left = shift;
    bins += round_bin_words(digit_bits);
  }
  return threshold;
}

}  // namespace jax_topk
