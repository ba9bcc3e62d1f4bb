// A few winners of a few short 32-bit rows, where only latency counts. Each lane of a row's warp
// sorts its own entries, and every round takes the best of the lanes' first ones.
#include "collectives/lane_keys.cuh"
#include "ops/top_k/plan.cuh"

namespace jax_topk {
namespace {

using Bits = uint32_t;

// Lane i gets the i-th best item, for i under `winners`.
template <int kEntries>
JAX_TOPK_DEVICE KeyIndex play_rounds(KeyIndex (&items)[kEntries], int winners) {
  KeyIndex own = kWorstItem;
#pragma unroll 1
  for (int place = 0; place < winners; ++place) {
    const uint32_t key = warp_min(key_of(items[0]));
    // The first lane that has it has the lowest index.
    const uint32_t lanes =
        __ballot_sync(kAllLanes, key_of(items[0]) == key && index_of(items[0]) != ~0u);
    const bool won = (lanes & -lanes) == 1u << lane_id();
    const uint32_t index = __shfl_sync(kAllLanes, index_of(items[0]), __ffs(lanes) - 1);
    if (lane_id() == place) own = make_item(key, index);
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      if (won) items[i] = i + 1 < kEntries ? items[i + 1] : kWorstItem;
    }
  }
  return own;
}

JAX_TOPK_DEVICE uint32_t place_by_index(uint32_t index, int winners) {
  uint32_t place = 0;
#pragma unroll 4
  for (int lane = 0; lane < winners; ++lane) place += __shfl_sync(kAllLanes, index, lane) < index;
  return place;
}

__global__ void __launch_bounds__(kLaneGroupThreads) tournament_top_k(TopKProblem problem) {
  constexpr int kEntries = kTournamentMaxN / 32;
  const LaneGroup group(32);
  if (group.row >= problem.rows) return;
  const Window window = problem.window(group.row);
  LaneKeys<Bits, kEntries> lane;
  const int first = group.member * kEntries;
  lane.load(problem.entries<Bits>(group.row, window) + first, window.length - first, problem.codec,
            0, 1);
  KeyIndex items[kEntries];
#pragma unroll
  for (int i = 0; i < kEntries; ++i) items[i] = make_item(lane.keys[i], first + i);
  sort_registers<0, kEntries>(items);

  const int winners = min(problem.k, window.length);
  const KeyIndex own = play_rounds(items, winners);
  const int place = problem.sorted ? group.member : place_by_index(index_of(own), winners);
  if (group.member < winners) {
    problem.write<Bits>(group.row * problem.k + place, problem.codec.bits<Bits>(key_of(own)),
                        window.begin + index_of(own));
  } else if (group.member < problem.k) {
    problem.write<Bits>(group.row * problem.k + group.member, problem.codec.padding, -1);
  }
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const TournamentPlan&) {
  stream.launch(tournament_top_k, lane_group_launch(problem.rows, 32), problem);
}

}  // namespace jax_topk
