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

// One warp compares this many keys sooner than a round counts them.
constexpr uint32_t kMostListedTies = 32;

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
  uint32_t all, earlier;
};
static_assert(kTeamTotalWords * 4 == 3 * 32 * sizeof(TeamCount));

// Sums the word that every block has at a lane's `place`, or each half of it. A warp reads a block:
// one warp reading them all took over a third of the kernel's time. `totals` starts as zeros.
template <int kEach>
JAX_TOPK_DEVICE void sum_over_team(Team team, const uint32_t* place, bool has_place,
                                   TeamCount* totals, TeamCount (&counts)[kEach]) {
  const auto part = [](uint32_t word, int i) {
    return kEach == 1 ? word : word >> 16 * i & 0xFFFF;
  };
  if (team.blocks == 1) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) counts[i] = {has_place ? part(*place, i) : 0, 0};
    return;
  }
#pragma unroll 1
  for (uint32_t other = warp_id(); has_place && other < team.blocks; other += warp_count()) {
    const uint32_t word = read_from_block(place, other);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      TeamCount& total = totals[32 * i + lane_id()];
      atomicAdd(&total.all, part(word, i));
      if (other < team.block) atomicAdd(&total.earlier, part(word, i));
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) counts[i] = totals[32 * i + lane_id()];
}

// A warp's counts are in lane order. Moves those that win whole to the sure side, and returns how
// many they are.
template <int kEach>
JAX_TOPK_DEVICE uint32_t pass_winners(const TeamCount (&counts)[kEach], Threshold& threshold) {
  uint32_t own = 0, passed = 0;
#pragma unroll
  for (const TeamCount& count : counts) own += count.all;
  uint32_t through = warp_inclusive_sum(own) - own;
  TeamCount sure{};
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

// Searches the team's histograms: first the sums of their stretches, then one stretch.
JAX_TOPK_DEVICE void narrow(Threshold threshold, const uint32_t* bins, const uint16_t* stretch_sums,
                            uint32_t stretches, int shift, Team team, TeamCount* totals) {
  TeamCount sums[2], counts[1];
  sum_over_team(team, reinterpret_cast<const uint32_t*>(stretch_sums) + lane_id(),
                2 * lane_id() < stretches, totals, sums);
  const uint32_t digit = kStretchBins * pass_winners(sums, threshold) + lane_id();
  sum_over_team(team, bins + digit, true, totals + 64, counts);
  if (warp_id() > 0) return;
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
