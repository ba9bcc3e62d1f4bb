// A router's groups of experts, whose keys are staged in shared memory. A lane takes a group.
#pragma once

#include "arch/vector.cuh"
#include "collectives/lane_group.cuh"
#include "ops/route/scorer.cuh"

namespace jax_topk {

// Gives the keys of the groups that lose the worst value. Keys are moved kRun at a time, which must
// divide a group's size.
template <int kRun>
JAX_TOPK_DEVICE void strike_out_losers(const RouteSettings& settings, LaneGroup lanes,
                                       uint32_t* keys, uint32_t* group_keys) {
  using Run = Pack<uint32_t, kRun>;
  const uint32_t runs = settings.experts / settings.groups / kRun;
  const auto for_each_run = [&](int group, auto visit) {
    uint32_t place = lane_id() % runs;  // Lanes start at different places, to spread the banks.
#pragma unroll 4
    for (uint32_t i = 0; i < runs; ++i, place = place + 1 == runs ? 0 : place + 1)
      visit((reinterpret_cast<Run*>(keys) + group * runs)[place]);
  };
#pragma unroll 1
  for (int group = lanes.member; group < settings.groups; group += lanes.lanes) {
    uint32_t first = kOutKey, second = kOutKey;
    for_each_run(group, [&](const Run run) {
#pragma unroll
      for (const uint32_t key : run.elements) {
        second = min(second, max(first, key));
        first = min(first, key);
      }
    });
    group_keys[group] =
        settings.sums_top_two ? key_of_score(float_of_key(first) + float_of_key(second)) : first;
  }
  __syncwarp();
#pragma unroll 1
  for (int group = lanes.member; group < settings.groups; group += lanes.lanes) {
    int ahead = 0;
#pragma unroll 4
    for (int other = 0; other < settings.groups; ++other) {
      ahead += group_keys[other] < group_keys[group] + (other < group);
    }
    if (ahead >= settings.top_groups) for_each_run(group, [](Run& run) { run = Run::of(kOutKey); });
  }
  __syncwarp();
}

}  // namespace jax_topk
