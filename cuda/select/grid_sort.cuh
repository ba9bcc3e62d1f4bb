// A grid puts the first few of a long list of items in order, in two launches.
//
// The first sorts the list a tile at a time, and beside that a sample, whose quantiles are the
// splitters. In the second, a block takes one slice, between two splitters, from every tile. What
// it finds ahead of the slice tells it where its own items go.
//
// The tiles take turns at the list, a short run each. A stretch of it may be a few tight clumps,
// which would crowd into a few buckets.
//
// Items may repeat here, and kWorstItem stands for a gap.
#pragma once

#include <optional>

#include "select/bucket_sort.cuh"
#include "select/strata.h"

namespace jax_topk {

struct GridSortPlan {
  SortLayout sort;  // Its capacity is a tile's length.
  int32_t threads, shared_bytes;
  uint32_t kept;       // Of each tile. No later item can be wanted.
  uint32_t splitters;  // There is one slice more.
  // For each tile, the part that a block is about to take, and where that goes in the block's list.
  SharedArray<uint16_t> begins, ends, slots;

  int64_t tiles(int64_t count) const { return ceil_div<int64_t>(count, sort.capacity); }
  // The launches' blocks, for each list.
  int64_t sorting_blocks(int64_t count) const { return 1 + tiles(count); }
  int64_t slices() const { return splitters + 1; }
};

// For the first `wanted` of up to `count` items. Empty if tiles would outnumber a tile's items.
inline std::optional<GridSortPlan> plan_grid_sort(int64_t count, int64_t wanted,
                                                  const DeviceLimits& device,
                                                  const SelectTuning& tuning) {
  std::optional<GridSortPlan> largest;
  for (int tile = kMinSortTile; tile <= kMaxSortTile; tile *= 2) {
    GridSortPlan plan{SortLayout(min(tile, tuning.max_sort_bins), tile, tile)};
    plan.threads = min(tile / tuning.sorted_items_per_thread, kMaxBlockThreads);
    plan.kept = min<int64_t>(wanted, tile);
    // Slices are half full on average, which leaves room for the sample's errors.
    if (plan.tiles(count) * plan.kept > tile)
      plan.splitters = min<int64_t>(ceil_div<int64_t>(wanted + wanted / 8, tile / 2), tile / 4);
    plan.shared_bytes = plan.sort.bytes;
    for (auto* array : {&plan.begins, &plan.ends, &plan.slots}) {
      append(*array, plan.tiles(count), plan.shared_bytes);
    }
    if (plan.tiles(count) > tile || plan.shared_bytes > device.shared_bytes) continue;
    largest = plan;
    if (!plan.splitters || int64_t{tile} * tile / 2 >= count * tuning.samples_per_slice) break;
  }
  return largest;
}

class GridSort {
 public:
  // `tiles` has room for `count` items. The kernel's shared memory starts with a SelectStorage.
  JAX_TOPK_DEVICE GridSort(const GridSortPlan& plan, KeyIndex* tiles, uint32_t count,
                           KeyIndex* splitters)
      : plan_(plan),
        tiles_(tiles),
        splitters_(splitters),
        count_(count),
        tile_count_(ceil_div(count, plan.sort.capacity)),
        turns_(count / kRun / max(tile_count_, 1u)) {}

  // The first launch. `load(i)` may read the tiles themselves: any item will do for the sample.
  template <typename Load>
  JAX_TOPK_DEVICE void sort_tile(uint32_t block, uint32_t wanted, uint32_t seed, Load load) const {
    const bool samples = block == 0;
    const uint32_t tile = samples ? 0 : block - 1;
    if (tile >= tile_count_ || (samples && !plan_.splitters)) return;
    const uint32_t length = samples ? min(count_, plan_.sort.capacity) : length_of(tile);
    const Strata strata(count_, length, seed);
    const BucketSort sorter(plan_.sort, shared<SelectStorage>());
    KeyIndex* items = sorter.items();
    load_all(items, length,
             [&](uint32_t i) { return load(samples ? strata.draw(i) : place_of(tile, i)); });
    const float share = min(1.f, rough_quotient(wanted, count_));
    const float reach = share * length + kDeviations * rough_sqrt(share * (1 - share) * length);
    const uint32_t kept = samples ? static_cast<uint32_t>(reach) + 3 : kept_of(tile);
    const uint32_t real = sort_repeats(sorter, length, kept,
                                       [&](uint32_t place, KeyIndex item) { items[place] = item; });
    __syncthreads();
    const auto sorted = [&](uint32_t i) { return i < real ? items[i] : kWorstItem; };
    if (samples) {
      const float step = rough_quotient(reach + 1, plan_.splitters);
      for (uint32_t i = threadIdx.x; i < plan_.splitters; i += blockDim.x) {
        splitters_[i] = sorted(static_cast<uint32_t>((i + 1) * step));
      }
    } else {
      for (uint32_t i = threadIdx.x; i < kept; i += blockDim.x)
        tiles_[place_of(tile, i)] = sorted(i);
    }
  }

  // The second launch: calls `emit(place, item)` for the slice's items under place `wanted`. The
  // last slice returns the place after all real items, or one past `wanted`.
  template <typename Emit>
  JAX_TOPK_DEVICE uint32_t merge_slice(uint32_t slice, uint32_t wanted, Emit emit) const {
    const KeyIndex first = slice ? splitters_[slice - 1] : 0;
    const KeyIndex end = slice < plan_.splitters ? splitters_[slice] : kWorstItem;
    uint16_t *begins = plan_.begins.data(), *ends = plan_.ends.data();
    uint32_t ahead = 0;
    for_own_tiles([&](uint32_t tile) {
      const uint2 cuts = count_under(tile, first, end);
      ahead += begins[tile] = cuts.x, ends[tile] = cuts.y;
    });
    uint32_t place = block_sum(ahead).total;
#pragma unroll 1
    while (place < wanted) {
      bool is_whole = true;
      PrefixSum taken;
      while ((taken = count_taken()).total > plan_.sort.capacity) halve(), is_whole = false;
      const BucketSort sorter(plan_.sort, shared<SelectStorage>());
      gather(taken, sorter.items());
      sort_repeats(sorter, taken.total, wanted - place,
                   [&](uint32_t own, KeyIndex item) { emit(place + own, item); });
      place += taken.total;
      if (is_whole) break;
      for_own_tiles([&](uint32_t tile) {
        begins[tile] = ends[tile], ends[tile] = count_under(tile, end, end).y;
      });
    }
    return place;
  }

 private:
  static constexpr uint32_t kRun = 8;

  JAX_TOPK_DEVICE uint32_t place_of(uint32_t tile, uint32_t i) const {
    return (i / kRun * tile_count_ + tile) * kRun + i % kRun;
  }
  JAX_TOPK_DEVICE uint32_t length_of(uint32_t tile) const {
    const uint32_t last_run = min(place_of(tile, turns_ * kRun), count_);
    return turns_ * kRun + min(count_ - last_run, kRun);
  }
  JAX_TOPK_DEVICE uint32_t kept_of(uint32_t tile) const { return min(length_of(tile), plan_.kept); }
  JAX_TOPK_DEVICE KeyIndex item_of(uint32_t tile, uint32_t i) const {
    return tiles_[place_of(tile, i)];
  }

  template <typename Visit>
  JAX_TOPK_DEVICE void for_own_tiles(Visit visit) const {
    const uint32_t each = ceil_div(tile_count_, blockDim.x), first = threadIdx.x * each;
#pragma unroll 1
    for (uint32_t tile = first; tile < min(first + each, tile_count_); ++tile) visit(tile);
  }

  JAX_TOPK_DEVICE static PrefixSum block_sum(uint32_t value) {
    __syncthreads();
    return block_prefix_sum(value, shared<SelectStorage>().scan);
  }

  // How many of a tile's items are under `a`, and under `b`. The two searches share their waits.
  JAX_TOPK_DEVICE uint2 count_under(uint32_t tile, KeyIndex a, KeyIndex b) const {
    const uint32_t length = kept_of(tile);
    const auto last_of = [&](uint32_t count) {
      return count <= length ? item_of(tile, count - 1) : kWorstItem;
    };
    uint2 under{0, 0};
#pragma unroll 1
    for (uint32_t step = plan_.sort.capacity; step; step /= 2) {
      const KeyIndex for_a = last_of(under.x + step), for_b = last_of(under.y + step);
      under = {under.x + (for_a < a ? step : 0), under.y + (for_b < b ? step : 0)};
    }
    return under;
  }

  JAX_TOPK_DEVICE uint32_t taken_from(uint32_t tile) const {
    return plan_.ends.data()[tile] - plan_.begins.data()[tile];
  }

  JAX_TOPK_DEVICE PrefixSum count_taken() const {
    uint32_t own = 0;
    for_own_tiles([&](uint32_t tile) { own += taken_from(tile); });
    return block_sum(own);
  }

  // For a slice that overflows: stops it at the middle of its longest part. Of items that equal
  // that one, those of earlier tiles come first.
  JAX_TOPK_DEVICE void halve() const {
    MinMax parts[1];
    for_own_tiles([&](uint32_t tile) { parts[0].include(taken_from(tile) << 16 | tile); });
    block_min_max(parts, shared<SelectStorage>().min_max);
    const uint32_t longest = parts[0].max & 0xFFFF;
    const uint32_t middle = plan_.begins.data()[longest] + (parts[0].max >> 17);
    const KeyIndex pivot = item_of(longest, middle);
    for_own_tiles([&](uint32_t tile) {
      const uint2 cuts = count_under(tile, pivot, pivot + 1);
      const uint32_t cut = tile == longest ? middle : tile < longest ? cuts.y : cuts.x;
      plan_.ends.data()[tile] = cut;
    });
  }

  JAX_TOPK_DEVICE void gather(PrefixSum taken, KeyIndex* items) const {
    uint16_t* slots = plan_.slots.data();
    for_own_tiles(
        [&](uint32_t tile) { slots[tile] = taken.before, taken.before += taken_from(tile); });
    __syncthreads();
    load_all(items, taken.total, [&](uint32_t slot) {
      uint32_t tile = 0;
      for (uint32_t step = 1u << (31 - __clz(tile_count_)); step; step /= 2) {
        if (tile + step < tile_count_ && slots[tile + step] <= slot) tile += step;
      }
      return item_of(tile, plan_.begins.data()[tile] + slot - slots[tile]);
    });
  }

  const GridSortPlan& plan_;
  KeyIndex *tiles_, *splitters_;
  uint32_t count_, tile_count_;
  uint32_t turns_;  // That every tile has.
};

}  // namespace jax_topk
