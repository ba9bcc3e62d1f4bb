// A block puts the first few of a list of items in order: into buckets by a histogram, then within
// each bucket by counting. An `Order` says which items take part, their bins and their sequence.
#pragma once

#include "select/block_select.cuh"
#include "select/row.cuh"
#include "select/tuning.h"

namespace jax_topk {

struct BestFirst {
  static constexpr bool kHasRepeats = false;
  Binning binning;

  JAX_TOPK_DEVICE bool includes(KeyIndex) const { return true; }
  JAX_TOPK_DEVICE uint32_t bin(KeyIndex item) const { return binning.bin(item); }
  JAX_TOPK_DEVICE static bool precedes(KeyIndex a, KeyIndex b) { return a < b; }
};

// The same, of items that may repeat and have any indices. kWorstItem takes no part.
struct BestFirstWithRepeats {
  static constexpr bool kHasRepeats = true;
  uint32_t first;  // Indices are stretched over their half, so that bins can split ties.
  int spread;
  Binning binning;

  JAX_TOPK_DEVICE BestFirstWithRepeats(MinMax keys, MinMax indices, uint32_t bins)
      : first(indices.min),
        spread(32 - shift_to_fit((indices.max - indices.min) | 1, 1)),
        binning(make_item(keys.min, 0), make_item(keys.max, (indices.max - first) << spread),
                bins) {}

  JAX_TOPK_DEVICE bool includes(KeyIndex item) const { return item != kWorstItem; }
  JAX_TOPK_DEVICE uint32_t bin(KeyIndex item) const {
    return binning.bin(make_item(key_of(item), (index_of(item) - first) << spread));
  }
  JAX_TOPK_DEVICE static bool precedes(KeyIndex a, KeyIndex b) { return a < b; }
};

// The items up to `cutoff`, by position.
struct ByPosition {
  static constexpr bool kHasRepeats = false;
  KeyIndex cutoff;
  uint32_t first;
  int shift;

  JAX_TOPK_DEVICE ByPosition(KeyIndex cutoff, MinMax positions, uint32_t bins)
      : cutoff(cutoff),
        first(positions.min),
        shift(shift_to_fit(positions.max - positions.min, bins)) {}

  JAX_TOPK_DEVICE bool includes(KeyIndex item) const { return item <= cutoff; }
  JAX_TOPK_DEVICE uint32_t bin(KeyIndex item) const { return (index_of(item) - first) >> shift; }
  JAX_TOPK_DEVICE static bool precedes(KeyIndex a, KeyIndex b) { return index_of(a) < index_of(b); }
};

// Items are compared four at a time, so a bucket may be read this far past its end.
constexpr int kBucketOverrun = 3;
constexpr int kMinSortBins = 128;  // A vector for each lane of a warp.

// The arrays that follow a SelectStorage, to order the first `winners` of up to `capacity` items.
struct SortLayout {
  uint32_t bin_count;  // A power of two.
  uint32_t capacity;
  int32_t bytes = sizeof(SelectStorage);
  SharedArray<uint32_t> bins;  // With a spare one, for items that take no part.
  SharedArray<KeyIndex> items, buckets;

  SortLayout() = default;
  SortLayout(uint32_t bin_count, uint32_t capacity, uint32_t winners)
      : bin_count(bin_count), capacity(capacity) {
    append(bins, bin_count + 1, bytes);
    append(items, capacity, bytes);
    append(buckets, min(capacity, winners + kMaxBucketItems) + kBucketOverrun, bytes);
  }
};

class BucketSort {
 public:
  // A barrier must come before `run`.
  JAX_TOPK_DEVICE BucketSort(const SortLayout& layout, SelectStorage& storage)
      : storage_(storage),
        bin_count_(layout.bin_count),
        bins_(layout.bins.data()),
        items_(layout.items.data()),
        buckets_(layout.buckets.data()) {
    clear(bins_, bin_count_);
  }

  JAX_TOPK_DEVICE SelectStorage& storage() const { return storage_; }
  JAX_TOPK_DEVICE KeyIndex* items() const { return items_; }
  JAX_TOPK_DEVICE uint32_t bins() const { return bin_count_; }

  // Calls `emit(place, item)` for the first `wanted` items. At least that many must take part.
  // `emit` may overwrite `items()[place]`.
  template <typename Order, typename Emit>
  JAX_TOPK_DEVICE void run(const Order& order, uint32_t count, uint32_t wanted, Emit emit) const {
    const SharedList list{items_, count};
    list.for_each([&](KeyIndex item) {
      atomicAdd(&bins_[order.includes(item) ? order.bin(item) : bin_count_], 1u);
    });
    __syncthreads();
    if (__syncthreads_or(place_buckets(wanted))) {
      sort_by_network(order, count);
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < wanted; i += blockDim.x) emit(i, items_[i]);
      return;
    }

    const uint32_t bucketed = storage_.bucketed;
    if (threadIdx.x < kBucketOverrun) buckets_[bucketed + threadIdx.x] = kWorstItem;
    list.for_each([&](KeyIndex item) {
      if (!order.includes(item)) return;
      const uint32_t slot = atomicAdd(&bins_[order.bin(item)], 1u);
      if (slot < bucketed) buckets_[slot] = item;
    });
    __syncthreads();

    // Each bin now holds its bucket's end, which is the next one's start.
#pragma unroll 1
    for (uint32_t slot = threadIdx.x; slot < bucketed; slot += blockDim.x) {
      const KeyIndex item = buckets_[slot];
      const uint32_t bin = order.bin(item), end = bins_[bin];
      uint32_t place = bin ? bins_[bin - 1] : 0;
      // Items of later buckets never precede this one, so the count may run on past the end.
#pragma unroll 1
      for (uint32_t other = place; other < end; other += kBucketOverrun + 1) {
#pragma unroll
        for (int i = 0; i <= kBucketOverrun; ++i) {
          const bool wins_ties = Order::kHasRepeats && other + i < slot;
          place += Order::precedes(buckets_[other + i], item + wins_ties);
        }
      }
      if (place < wanted) emit(place, item);
    }
  }

 private:
  // Turns counts into starts, notes where the last wanted bucket ends, and tells whether this
  // thread saw a wanted bucket that is too large.
  JAX_TOPK_DEVICE bool place_buckets(uint32_t wanted) const {
    uint4* quads = reinterpret_cast<uint4*>(bins_);
    const uint32_t each = max(1u, bin_count_ / 4 >> (__ffs(blockDim.x) - 1));
    const uint32_t first = threadIdx.x * each, end = min(first + each, bin_count_ / 4);
    uint32_t sum = 0;
#pragma unroll 1
    for (uint32_t i = first; i < end; ++i) sum += quads[i].x + quads[i].y + quads[i].z + quads[i].w;
    uint32_t start = block_prefix_sum(sum, storage_.scan).before, largest = 0, wanted_end = 0;
    const auto place = [&](uint32_t size) {
      const uint32_t own = start;
      start += size;
      if (own < wanted) largest = max(largest, size), wanted_end = start;
      return own;
    };
#pragma unroll 1
    for (uint32_t i = first; i < end; ++i) {
      const uint4 sizes = quads[i];
      quads[i] = uint4{place(sizes.x), place(sizes.y), place(sizes.z), place(sizes.w)};
    }
    if (wanted_end >= wanted) storage_.bucketed = wanted_end;
    return largest > kMaxBucketItems;
  }

  // A bitonic sort in place. Every exchange sends the later item up, so no padding is needed.
  template <typename Order>
  JAX_TOPK_DEVICE void sort_by_network(const Order& order, uint32_t count) const {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      if (!order.includes(items_[i])) items_[i] = kWorstItem;
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t half = 1; half < count; half *= 2) {
#pragma unroll 1
      for (uint32_t distance = half; distance > 0; distance /= 2) {
#pragma unroll 1
        for (uint32_t pair = threadIdx.x;; pair += blockDim.x) {
          const uint32_t i = 2 * pair - (pair & (distance - 1));
          const uint32_t j = i ^ (distance == half ? 2 * half - 1 : distance);
          if (i >= count) break;
          if (j >= count) continue;
          const KeyIndex a = items_[i], b = items_[j];
          if (Order::precedes(b, a)) items_[i] = b, items_[j] = a;
        }
        __syncthreads();
      }
    }
  }

  SelectStorage& storage_;
  uint32_t bin_count_;
  uint32_t* bins_;
  KeyIndex* items_;
  KeyIndex* buckets_;
};

// Calls `emit(place, item)` for the first `wanted` of the sorter's items, and returns how many
// there were. A thread may just have written those that a loop over the block gives it.
template <typename Emit>
JAX_TOPK_DEVICE uint32_t sort_repeats(const BucketSort& sorter, uint32_t count, uint32_t wanted,
                                      Emit emit) {
  MinMax halves[2];
  uint32_t real = 0;
  SharedList{sorter.items(), count}.for_each([&](KeyIndex item) {
    if (item == kWorstItem) return;
    halves[0].include(key_of(item)), halves[1].include(index_of(item)), ++real;
  });
  real = block_prefix_sum(real, sorter.storage().scan).total;
  block_min_max(halves, sorter.storage().min_max);
  wanted = min(wanted, real);
  if (wanted) {
    sorter.run(BestFirstWithRepeats(halves[0], halves[1], sorter.bins()), count, wanted, emit);
  }
  return wanted;
}

}  // namespace jax_topk
