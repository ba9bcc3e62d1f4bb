// The best k of 32-bit keys that a group of lanes holds, for k well under their number.
//
// A key and its index need 64 bits, which triples the cost of a network. So the network runs on
// bare keys, and on a quarter of them, only to find a bound that little more than k entries meet.
#pragma once

#include <optional>

#include "collectives/lane_group.cuh"
#include "collectives/lane_keys.cuh"
#include "common/key_index.h"
#include "select/sorting_network.cuh"
#include "select/tuning.h"

namespace jax_topk {

constexpr int kScreenedGroupSize = 4;

struct ScreenedPlan {
  int32_t lane_entries, list_lanes, row_lanes;
};

// Empty if the row is too long, or k too large a part of it.
inline std::optional<ScreenedPlan> plan_screened(int64_t rows, int n, int k,
                                                 const DeviceLimits& device,
                                                 const SelectTuning& tuning) {
  const int64_t wanted =
      max<int64_t>(tuning.idle_lanes_per_row(rows, device), k / tuning.screen_winners_per_lane);
  const int64_t lanes = clamp<int64_t>(wanted, tuning.min_screen_lanes, 32);
  const int entries = power_of_two_within(ceil_div<int64_t>(n, lanes), 8, 32);
  if (n > 32 * entries) return std::nullopt;
  const int row_lanes = power_of_two_within(ceil_div(n, entries), 1, 32);
  const int lane_groups = entries / kScreenedGroupSize;
  if (2 * k > lane_groups * row_lanes) return std::nullopt;
  return ScreenedPlan{entries, power_of_two_within(ceil_div(k, lane_groups), 1, 32), row_lanes};
}

// Fewer than k groups beat the bound, which caps the candidates. Items are compared four at a time.
JAX_TOPK_HOST_DEVICE int candidate_slots(int k) { return kScreenedGroupSize * k + 4; }
// Candidates, then winners: an odd number of vectors, so that neighbouring rows use different
// banks.
JAX_TOPK_HOST_DEVICE int screening_items(int k) {
  return 2 * ((candidate_slots(k) + round_up(k, 4)) / 2 | 1);
}

// The k-th best of the groups' best keys: k entries or more are at least as good.
template <int kEntries>
JAX_TOPK_DEVICE uint32_t find_bound(const LaneKeys<uint32_t, kEntries>& lane, int k,
                                    ScreenedPlan plan) {
  constexpr int kGroups = kEntries / kScreenedGroupSize;
  uint32_t best[kGroups];
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    best[i] = lane.keys[i];
#pragma unroll
    for (int j = 1; j < kScreenedGroupSize; ++j) best[i] = min(best[i], lane.keys[i + j * kGroups]);
  }
  sort_list(best, plan.list_lanes);
  merge_across_lanes(best, plan.list_lanes, plan.row_lanes);
  const uint32_t place = k - 1;
  uint32_t bound = best[0];
#pragma unroll
  for (int i = 1; i < kGroups; ++i) {
    if (i <= place % kGroups) bound = best[i];
  }
  return __shfl_sync(kAllLanes, bound, (lane_id() & -plan.row_lanes) + place / kGroups);
}

// Fills a list up to a multiple of four with items that precede nothing.
JAX_TOPK_DEVICE void pad_list(KeyIndex* items, int count, LaneGroup group) {
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (group.member == 0 && i < (-count & 3)) items[count + i] = kWorstItem;
  }
}

// Lists the entries that meet the bound, and returns how many. `fetch(index)` gives an entry's
// bits.
template <int kEntries, typename Fetch>
JAX_TOPK_DEVICE int list_candidates(const LaneKeys<uint32_t, kEntries>& lane, uint32_t bound,
                                    int winners, Fetch fetch, KeyCodec codec, LaneGroup group,
                                    KeyIndex* candidates) {
  uint32_t kept = lane.up_to(bound);
  PrefixSum slots = group_prefix_sum(__popc(kept), group.lanes);
  if (__any_sync(kAllLanes, bound == lane.kWorst || slots.total > 2u * winners)) {
    const uint32_t better = lane.under(bound);
    const int wanted = winners - group_prefix_sum(__popc(better), group.lanes).total;
    kept = better | lane.first_ties(kept & ~better, wanted, group.lanes);
    slots = group_prefix_sum(__popc(kept), group.lanes);
  }
  // Registers cannot be indexed, so the few values needed are read again, from the cache.
  constexpr int kInFlight = kEntries < 16 ? 2 : 3;
#pragma unroll 1
  for (KeyIndex* slot = candidates + slots.before; kept; slot += kInFlight) {
    uint32_t indices[kInFlight], bits[kInFlight];
    const int count = __popc(kept);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      indices[i] = lane.row_index(pop_lowest_bit(kept), group.member, group.lanes);
      if (i < count) bits[i] = fetch(indices[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i < count) slot[i] = make_item(codec.key<uint32_t>(bits[i]), indices[i]);
    }
  }
  pad_list(candidates, slots.total, group);
  __syncwarp();
  return slots.total;
}

// Calls `place_item(place, item)` for each item, placed by its `Part`: all of it, or its index.
template <typename Part, typename Place>
JAX_TOPK_DEVICE void rank_by_counting(const KeyIndex* items, int count, LaneGroup group,
                                      Place place_item) {
#pragma unroll 1
  for (int slot = group.member; slot < count; slot += group.lanes) {
    const KeyIndex item = items[slot];
    uint32_t place = 0;
#pragma unroll 1
    for (const KeyIndex* others = items; others < items + count; others += 4) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 pair = reinterpret_cast<const uint4*>(others)[i];
        place = count_preceding(place, static_cast<Part>(make_item(pair.y, pair.x)),
                                static_cast<Part>(item));
        place = count_preceding(place, static_cast<Part>(make_item(pair.w, pair.z)),
                                static_cast<Part>(item));
      }
    }
    place_item(static_cast<int>(place), item);
  }
}

// Returns the items of the `winners` best entries, best first, at the end of `scratch`. The group
// may read them after a __syncwarp.
template <int kEntries, typename Fetch>
JAX_TOPK_DEVICE KeyIndex* screen(const LaneKeys<uint32_t, kEntries>& lane, int k, int winners,
                                 Fetch fetch, KeyCodec codec, ScreenedPlan plan, LaneGroup group,
                                 KeyIndex* scratch) {
  const uint32_t bound = find_bound(lane, k, plan);
  const int count = list_candidates(lane, bound, winners, fetch, codec, group, scratch);
  KeyIndex* best = scratch + candidate_slots(k);
  rank_by_counting<KeyIndex>(scratch, count, group, [&](int place, KeyIndex item) {
    if (place < winners) best[place] = item;
  });
  return best;
}

}  // namespace jax_topk
