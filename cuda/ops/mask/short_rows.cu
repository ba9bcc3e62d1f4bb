// top_k_mask of rows that fit the registers of a few lanes: a binary search for the last winner.
#include "collectives/lane_group.cuh"
#include "collectives/lane_keys.cuh"
#include "ops/logits/logits.h"
#include "ops/top_k/tuning.h"

namespace jax_topk {
namespace {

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
    const int first = Lane::index_of(entry, group.member, group.lanes);
    Run run;
#pragma unroll
    for (int i = 0; i < Lane::kLength; ++i) run.elements[i] = marks >> (entry + i) & 1;
    run.store(mask + first, is_aligned, window.length - first);
  }
}

template <typename Bits, int kEntries>
__global__ void __launch_bounds__(kBitonicThreads)
    short_top_k_mask(MaskProblem problem, int row_lanes) {
  const TopKProblem& input = problem.input;
  const LaneGroup group(row_lanes);
  const Window window = group.window(input);
  const bool exists = group.row < input.rows;
  LaneKeys<Bits, kEntries> lane;
  lane.load(input.entries<Bits>(group.row, window), window.length, input.codec, group.member,
            group.lanes);
  const uint32_t marks =
      mark_winners(lane, exists ? clamped(problem.ks[group.row], 0, window.length) : 0, group);
  if (exists)
    write_marks<Bits, kEntries>(marks, problem.mask + group.row * input.n, input.n, window, group);
}

}  // namespace

void launch_short_mask(Stream& stream, const MaskProblem& problem, const DeviceLimits& device) {
  const int n = problem.input.n;
  // Fewer lanes share fewer counts, but each then has more to count.
  const bool is_idle = problem.input.rows * n <=
                       8 * int64_t{device.multiprocessors} * Tuning::kIdleLanesPerMultiprocessor;
  const int entries = n <= (is_idle ? 32 : 4) * 8 ? 8 : 32;
  const int row_lanes = power_of_two_within(ceil_div(n, entries), 1, 32);
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    stream.launch(entries == 8 ? short_top_k_mask<Bits, 8> : short_top_k_mask<Bits, 32>,
                  lane_group_launch(problem.input.rows, row_lanes, 0), problem, row_lanes);
  });
}

}  // namespace jax_topk
