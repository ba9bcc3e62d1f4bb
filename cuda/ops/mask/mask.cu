// top_k_mask: finds each row's last winner, and marks the entries up to it.
#include "collectives/lane_group.cuh"
#include "collectives/lane_keys.cuh"
#include "ops/mask/mask.h"
#include "select/write_kept.cuh"

namespace jax_topk {
namespace {

constexpr int kFewEntries = 8, kManyEntries = 32;  // That a lane holds.

// A bit for each of this lane's entries that is among the group's `winners` best.
template <typename Bits, int kEntries>
JAX_TOPK_DEVICE uint32_t mark_winners(const LaneKeys<Bits, kEntries>& lane, uint32_t winners,
                                      LaneGroup group) {
  uint32_t limit = 0, marks = 0, marked = 0;  // The keys under `limit` are marked, and all win.
#pragma unroll 1
  for (uint32_t bit = lane.kWorst / 2 + 1; bit && __any_sync(kAllLanes, marked < winners);
       bit /= 2) {
    const uint32_t tried = lane.under(limit | bit);
    const uint32_t count = group_prefix_sum(__popc(tried), group.lanes).total;
    if (count <= winners) limit |= bit, marks = tried, marked = count;
  }
  return marks | lane.first_ties(lane.up_to(limit) & ~marks, winners - marked, group.lanes);
}

// The same for a row that one lane holds. A search would take a step for each bit that keys share.
template <int kEntries>
JAX_TOPK_DEVICE uint32_t mark_by_pairs(const uint32_t (&keys)[kEntries], uint32_t winners) {
  uint32_t ahead[kEntries] = {}, marks = 0;
#pragma unroll
  for (int entry = 0; entry < kEntries; ++entry) {
#pragma unroll
    for (int later = entry + 1; later < kEntries; ++later) {
      const bool loses = keys[later] < keys[entry];
      ahead[entry] += loses, ahead[later] += !loses;
    }
    marks |= uint32_t{ahead[entry] < winners} << entry;
  }
  return marks;
}

template <typename Bits, int kEntries>
JAX_TOPK_DEVICE void write_marks(uint32_t marks, uint8_t* mask, int n, Window window,
                                 LaneGroup group) {
  using Lane = LaneKeys<Bits, kEntries>;
  using Run = Pack<uint8_t, Lane::kLength>;
#pragma unroll 1
  for (int i = group.member; i < n - window.length; i += group.lanes)
    mask[i < window.begin ? i : i + window.length] = false;
  mask += window.begin;
  const bool is_aligned = Run::is_aligned(mask);
#pragma unroll
  for (int entry = 0; entry < kEntries; entry += Lane::kLength) {
    const int first = Lane::row_index(entry, group.member, group.lanes);
    Run run;
#pragma unroll
    for (int i = 0; i < Lane::kLength; ++i) run.elements[i] = marks >> (entry + i) & 1;
    run.store(mask + first, is_aligned, window.length - first);
  }
}

// Rows that fit the registers of a few lanes: a binary search for the last winner.
template <typename Bits, int kEntries>
__global__ void __launch_bounds__(kLaneGroupThreads)
    short_top_k_mask(MaskProblem problem, int row_lanes) {
  const TopKProblem& input = problem.input;
  const LaneGroup group(row_lanes);
  const Window window = group.window(input);
  const bool exists = group.row < input.rows;
  LaneKeys<Bits, kEntries> lane;
  lane.load(input.entries<Bits>(group.row, window), window.length, input.codec, group.member,
            group.lanes);
  const uint32_t winners = exists ? clamp(problem.k(group.row), 0, window.length) : 0;
  const uint32_t marks = kEntries == kFewEntries && row_lanes == 1
                             ? mark_by_pairs(lane.keys, winners)
                             : mark_winners(lane, winners, group);
  if (exists)
    write_marks<Bits, kEntries>(marks, problem.mask + group.row * input.n, input.n, window, group);
}

using MaskStorage = CandidatesStorage<uint32_t>;

template <typename Bits>
__global__ void __launch_bounds__(1024) top_k_mask(const __grid_constant__ MaskProblem problem,
                                                   const __grid_constant__ CandidatesPlan plan) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  Row<Bits> row(problem.input, cluster.row());
  row.winners = clamp<int32_t>(problem.k(row.number), 0, row.length());
  const uint32_t n = problem.input.n, begin = row.index_of_origin + row.first,
                 end = begin + row.length();
  uint8_t* mask = problem.mask + row.number * n;
  if (row.winners == 0) return fill<uint8_t>(mask, n, false, cluster);
  if (row.length() < n) {
    fill<uint8_t>(mask, begin, false, cluster);
    fill<uint8_t>(mask + end, n - end, false, cluster);
  }
  if (row.winners == row.length()) return fill<uint8_t>(mask + begin, row.length(), true, cluster);

  Candidates<Bits> candidates(row, cluster, {0, kWorstItem}, plan);
  const KeyIndex last = candidates.last_winner(candidates.fill(row.winners), row.winners);
  write_kept<uint8_t>(
      row, cluster, candidates, problem.mask, false, [&](KeyIndex item) { return item <= last; },
      [](KeyIndex) { return uint8_t{1}; });
}

void launch_short_mask(Stream& stream, const MaskProblem& problem, const DeviceLimits& device) {
  const int n = problem.input.n;
  const MaskTuning tuning = tuning_for(device, kMaskTuning);
  const bool is_idle = n <= tuning.idle_lanes_per_row(problem.input.rows, device) * kFewEntries;
  const bool is_thin = n <= (is_idle ? tuning.idle_thin_lanes_max_n : tuning.thin_lanes_max_n);
  const int row_lanes =
      power_of_two_within(ceil_div(n, is_thin ? kFewEntries : kManyEntries), 1, 32);
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    stream.launch(
        is_thin ? short_top_k_mask<Bits, kFewEntries> : short_top_k_mask<Bits, kManyEntries>,
        lane_group_launch(problem.input.rows, row_lanes), problem, row_lanes);
  });
}

}  // namespace

void launch_top_k_mask(Stream& stream, MaskProblem problem, const DeviceLimits& device) {
  constexpr int kWarpEntries = 32 * kManyEntries;
  if (problem.input.n <= kWarpEntries) return launch_short_mask(stream, problem, device);
  const CandidatesPlan plan =
      plan_candidates<MaskStorage>(problem.input, device, tuning_for(device, kMaskTuning));
  problem.input.sample_seed = stream.sample_seed();
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    stream.launch(top_k_mask<decltype(bits)>, plan.launch(problem.input.rows), problem, plan);
  });
}

}  // namespace jax_topk
