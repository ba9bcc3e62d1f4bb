// Top-k of short rows of 32-bit entries, for k well under n.
#include "ops/top_k/plan.cuh"

namespace jax_topk {
namespace {

using Bits = uint32_t;

template <int kEntries>
__global__ void __launch_bounds__(kLaneGroupThreads)
    screened_top_k(TopKProblem problem, ScreenedPlan plan) {
  const LaneGroup group(plan.row_lanes);
  const Window window = group.window(problem);
  const Bits* entries = problem.entries<Bits>(group.row, window);
  const int winners = min(problem.k, window.length);
  KeyIndex* scratch = &shared<KeyIndex>() + group.row_in_block * screening_items(problem.k);
  const auto write = [&](int place, KeyIndex item) {
    problem.write<Bits>(group.row * problem.k + place, problem.codec.bits<Bits>(key_of(item)),
                        window.begin + index_of(item));
  };

  LaneKeys<Bits, kEntries> lane;
  lane.load(entries, window.length, problem.codec, group.member, group.lanes);
  const auto fetch = [&](uint32_t index) { return __ldg(entries + index); };
  KeyIndex* best = screen(lane, problem.k, winners, fetch, problem.codec, plan, group, scratch);
  if (!problem.sorted) pad_list(best, winners, group);
  __syncwarp();
  if (problem.sorted) {
#pragma unroll 1
    for (int place = group.member; place < winners; place += group.lanes) write(place, best[place]);
  } else {
    rank_by_counting<uint32_t>(best, winners, group, write);
  }
  if (group.row < problem.rows) problem.pad<Bits>(group.row, winners + group.member, group.lanes);
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const ScreenedPlan& plan) {
  const auto kernel = plan.lane_entries == 8    ? screened_top_k<8>
                      : plan.lane_entries == 16 ? screened_top_k<16>
                                                : screened_top_k<32>;
  stream.launch(
      kernel, lane_group_launch<KeyIndex>(problem.rows, plan.row_lanes, screening_items(problem.k)),
      problem, plan);
}

}  // namespace jax_topk
