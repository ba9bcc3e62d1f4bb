// A router's groups of experts, whose keys are staged in shared memory. A lane takes a group.
#pragma once

#include "arch/vector.cuh"
#include "collectives/lane_group.cuh"
#include "ops/route/scorer.cuh"

namespace jax_topk {

// Keys are moved kRun at a time, which must divide a group's size.
template <int kRun>
class ExpertGroups {
 public:
  JAX_TOPK_DEVICE ExpertGroups(const RouteSettings& settings, uint32_t* keys)
      : settings_(settings),
        runs_(reinterpret_cast<Run*>(keys)),
        runs_each_(settings.experts / settings.groups / kRun) {}

  JAX_TOPK_DEVICE void strike_out_losers(LaneGroup lanes, uint32_t* group_keys) const {
#pragma unroll 1
    for (int group = lanes.member; group < settings_.groups; group += lanes.lanes)
      group_keys[group] = key_of(group);
    __syncwarp();
#pragma unroll 1
    for (int group = lanes.member; group < settings_.groups; group += lanes.lanes) {
      int ahead = 0;
#pragma unroll 4
      for (int other = 0; other < settings_.groups; ++other) {
        ahead += group_keys[other] < group_keys[group] + (other < group);
      }
      if (ahead >= settings_.top_groups) strike_out(group);
    }
    __syncwarp();
  }

 private:
  using Run = Pack<uint32_t, kRun>;

  // Lanes start at different places, to spread the banks.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each_run(int group, Visit visit) const {
    Run* own = runs_ + group * runs_each_;
    uint32_t place = lane_id() % runs_each_;
#pragma unroll 4
    for (uint32_t i = 0; i < runs_each_; ++i, place = place + 1 == runs_each_ ? 0 : place + 1)
      visit(own[place]);
  }

  JAX_TOPK_DEVICE uint32_t key_of(int group) const {
    uint32_t first = kOutKey, second = kOutKey;
    for_each_run(group, [&](const Run run) {
#pragma unroll
      for (const uint32_t key : run.elements) {
        second = lesser(second, greater(first, key));
        first = lesser(first, key);
      }
    });
    return settings_.sums_top_two ? key_of_score(float_of_key(first) + float_of_key(second))
                                  : first;
  }

  JAX_TOPK_DEVICE void strike_out(int group) const {
    for_each_run(group, [](Run& run) { run = Run::of(kOutKey); });
  }

  const RouteSettings& settings_;
  Run* runs_;
  uint32_t runs_each_;
};

JAX_TOPK_DEVICE void strike_out_losing_groups(const RouteSettings& settings, LaneGroup lanes,
                                              uint32_t* keys, uint32_t* group_keys) {
  if (settings.experts / settings.groups % 4 == 0) {
    ExpertGroups<4>(settings, keys).strike_out_losers(lanes, group_keys);
  } else {
    ExpertGroups<1>(settings, keys).strike_out_losers(lanes, group_keys);
  }
}

}  // namespace jax_topk
