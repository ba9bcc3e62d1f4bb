// Finds the bin of the last winner in the histograms of a block or of a cluster.
#pragma once

#include "collectives/cluster.cuh"
#include "ops/top_k/plan.cuh"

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

}  // namespace jax_topk
