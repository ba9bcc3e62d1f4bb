// A block puts the first few of a list of items in order: into buckets by a histogram, then within
// each bucket by counting. An `Order` says which items take part, their bins and their sequence.
#pragma once

#include "select/block_select.cuh"
#include "select/row.cuh"
#include "select/tuning.h"

namespace jax_topk {

struct BestFirst {
  using Part = KeyIndex;  // What of an item decides.
  static constexpr bool kHasRepeats = false;
  Binning binning;

  JAX_TOPK_DEVICE bool includes(KeyIndex) const { return true; }
  JAX_TOPK_DEVICE uint32_t bin(KeyIndex item) const { return binning.bin(item); }
};

// Between the keys of the smallest negative and positive floats of a list lie dozens of empty
// powers of two, which would take most of its bins. This closes that gap, and keeps the keys'
// order.
struct ZeroGap {
  uint32_t middle, half_width = 0;

  JAX_TOPK_DEVICE explicit ZeroGap(MinMax keys) : middle(keys.max >> 16 ? 1u << 31 : 1u << 15) {}

  JAX_TOPK_DEVICE bool may_lie_within(MinMax keys) const {
    return keys.max - keys.min > middle / 8;
  }
  JAX_TOPK_DEVICE uint32_t distance(uint32_t key) const {
    return key >= middle ? key - middle : middle - 1 - key;
  }
  JAX_TOPK_DEVICE uint32_t closed(uint32_t key) const {
    return key >= middle ? max(key - half_width, middle) : min(key + half_width, middle - 1);
  }
};

// It also closes the gap before the worst key, which is that of a mask's -inf, or of padding.
class ClosedKeys {
 public:
  // What `include` gathers: the least distance from zero, and the next worst key.
  using Others = MinMax;

  JAX_TOPK_DEVICE explicit ClosedKeys(MinMax keys) : gap_(keys), worst_(keys.max) {}

  JAX_TOPK_DEVICE bool is_worst(KeyIndex item) const { return key_of(item) == worst_; }
  JAX_TOPK_DEVICE void include(KeyIndex item, Others& others) const {
    if (is_worst(item)) return;
    const uint32_t key = key_of(item);
    others = {min(others.min, gap_.distance(key) - 1), max(others.max, key)};  // Zeros wrap round.
  }
  JAX_TOPK_DEVICE void close(Others others) {
    gap_.half_width = min(others.min, gap_.middle - 1);
    worst_closed_ = gap_.closed(others.max) + 1;
  }

  JAX_TOPK_DEVICE KeyIndex item(uint32_t key, uint32_t index) const {
    return make_item(key == worst_ ? worst_closed_ : gap_.closed(key), index);
  }

 private:
  ZeroGap gap_;
  uint32_t worst_, worst_closed_ = 0;
};

// The same order, for keys that lie far apart.
struct BestFirstOverGaps {
  using Part = KeyIndex;
  static constexpr bool kHasRepeats = false;
  ClosedKeys closed;
  Binning binning;

  JAX_TOPK_DEVICE BestFirstOverGaps(KeyRange all, ClosedKeys closed, uint32_t bins)
      : closed(closed),
        binning(closed.item(key_of(all.best), 0),
                closed.item(key_of(all.worst), index_of(all.worst)), bins) {}

  JAX_TOPK_DEVICE bool includes(KeyIndex) const { return true; }
  JAX_TOPK_DEVICE uint32_t bin(KeyIndex item) const {
    return binning.bin(closed.item(key_of(item), index_of(item)));
  }
};

// The same order, of items that may repeat and have any indices. kWorstItem takes no part.
struct BestFirstWithRepeats {
  using Part = KeyIndex;
  static constexpr bool kHasRepeats = true;
  ClosedKeys closed;
  uint32_t first;  // Indices are stretched over their half, so that bins can split ties.
  int spread;
  uint32_t first_tie;  // Those of the worst key have a range of their own, often a far shorter one.
  Binning binning;

  JAX_TOPK_DEVICE BestFirstWithRepeats(MinMax keys, ClosedKeys closed, MinMax indices, MinMax ties,
                                       uint32_t bins)
      : closed(closed),
        first(indices.min),
        spread(32 - shift_to_fit((indices.max - indices.min) | 1, 1)),
        first_tie(ties.min),
        binning(closed.item(keys.min, 0), closed.item(keys.max, ties.max - ties.min), bins) {}

  JAX_TOPK_DEVICE bool includes(KeyIndex item) const { return item != kWorstItem; }
  JAX_TOPK_DEVICE uint32_t bin(KeyIndex item) const {
    const uint32_t index = index_of(item);
    return binning.bin(closed.item(
        key_of(item), closed.is_worst(item) ? index - first_tie : (index - first) << spread));
  }
};

// The items up to `cutoff`, by position.
struct ByPosition {
  using Part = uint32_t;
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
};

struct Places {
  uint32_t first, end;
};

// Items are compared four at a time, so a bucket may be read this far past its end.
constexpr int kBucketOverrun = 3;
constexpr int kMinSortBins = 128;  // A vector for each lane of a warp.

// The arrays that follow a SelectStorage, to order the first `winners` of up to `capacity` items.
struct SortLayout {
  uint32_t bin_count;  // A power of two.
  uint32_t capacity;
  int32_t bytes;
  SharedArray<uint32_t> bins;  // With a spare one, for items that take no part.
  SharedArray<KeyIndex> items, buckets;

  SortLayout() = default;
  SortLayout(uint32_t bin_count, uint32_t capacity, uint32_t winners,
             int32_t storage_bytes = sizeof(SelectStorage))
      : bin_count(bin_count), capacity(capacity), bytes(storage_bytes) {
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

  // Calls `emit(place, item)` for the `wanted` places, which are not empty. Enough items must take
  // part. `emit` may overwrite `items()[place]`.
  template <typename Order, typename Emit>
  JAX_TOPK_DEVICE void run(const Order& order, uint32_t count, Places wanted, Emit emit) const {
    using Part = typename Order::Part;
    const SharedList list{items_, count};
    list.for_each([&](KeyIndex item) {
      atomicAdd(&bins_[order.includes(item) ? order.bin(item) : bin_count_], 1u);
    });
    __syncthreads();
    if (__syncthreads_or(place_buckets(wanted))) {
      sort_by_network(order, count);
#pragma unroll 1
      for (uint32_t i = wanted.first + threadIdx.x; i < wanted.end; i += blockDim.x)
        emit(i, items_[i]);
      return;
    }

    const BucketEdge first = storage_.first_bucket, last = storage_.last_bucket;
    if (threadIdx.x < kBucketOverrun) buckets_[last.place + threadIdx.x] = kWorstItem;
    list.for_each([&](KeyIndex item) {
      const uint32_t bin = order.bin(item);
      if (order.includes(item) && bin - first.bin <= last.bin - first.bin)
        buckets_[atomicAdd(&bins_[bin], 1u)] = item;
    });
    __syncthreads();

    // Each of those bins now holds its bucket's end, which is the next one's start.
#pragma unroll 1
    for (uint32_t slot = first.place + threadIdx.x; slot < last.place; slot += blockDim.x) {
      const KeyIndex item = buckets_[slot];
      const uint32_t bin = order.bin(item), end = bins_[bin];
      uint32_t place = bin > first.bin ? bins_[bin - 1] : first.place;
      // Items of later buckets never precede this one, so the count may run on past the end.
      uint32_t other = place;
#pragma unroll 1
      do {
#pragma unroll
        for (int i = 0; i <= kBucketOverrun; ++i) {
          const bool wins_ties = Order::kHasRepeats && other + i < slot;
          place = count_preceding(place, static_cast<Part>(buckets_[other + i]),
                                  static_cast<Part>(item + wins_ties));
        }
      } while ((other += kBucketOverrun + 1) < end);
      if (place - wanted.first < wanted.end - wanted.first) emit(place, item);
    }
  }

 private:
  // Turns counts into starts, notes where the wanted buckets start and end, and tells whether this
  // thread saw one of them that is too large.
  JAX_TOPK_DEVICE bool place_buckets(Places wanted) const {
    uint4* quads = reinterpret_cast<uint4*>(bins_);
    const uint32_t each = max(1u, bin_count_ / 4 >> (__ffs(blockDim.x) - 1));
    const uint32_t first = threadIdx.x * each, end = min(first + each, bin_count_ / 4);
    uint32_t sum = 0;
#pragma unroll 1
    for (uint32_t i = first; i < end; ++i) sum += quads[i].x + quads[i].y + quads[i].z + quads[i].w;
    const uint32_t own_start = block_prefix_sum(sum, storage_.scan).before;
    // A bucket is wanted if it starts before the last place, and ends after the first.
    uint32_t start = own_start, largest = 0;
    BucketEdge from{4 * first, own_start}, to{4 * first - 1, own_start};
    const auto place = [&](uint32_t size) {
      const uint32_t own = start;
      start += size;
      if (start <= wanted.first) from = {from.bin + 1, start};
      if (own < wanted.end) to = {to.bin + 1, start}, largest = max(largest, size);
      return own;
    };
#pragma unroll 1
    for (uint32_t i = first; i < end; ++i) {
      const uint4 sizes = quads[i];
      quads[i] = uint4{place(sizes.x), place(sizes.y), place(sizes.z), place(sizes.w)};
    }
    if (wanted.first - own_start < sum) storage_.first_bucket = from;
    if (wanted.end - 1 - own_start < sum) storage_.last_bucket = to;
    return largest > kMaxBucketItems && start > wanted.first;
  }

  // A bitonic sort in place. Every exchange sends the later item up, so no padding is needed.
  template <typename Order>
  JAX_TOPK_DEVICE void sort_by_network(const Order& order, uint32_t count) const {
    using Part = typename Order::Part;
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
          if (static_cast<Part>(b) < static_cast<Part>(a)) items_[i] = b, items_[j] = a;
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
  SelectStorage& storage = sorter.storage();
  const SharedList list{sorter.items(), count};
  MinMax halves[2];
  uint32_t real = 0;
  list.for_each([&](KeyIndex item) {
    if (item == kWorstItem) return;
    halves[0].include(key_of(item)), halves[1].include(index_of(item)), ++real;
  });
  block_min_max(halves, storage.min_max);
  wanted = min(wanted, block_prefix_sum(real, storage.scan).total);
  if (wanted == 0) return 0;

  ClosedKeys closed(halves[0]);
  MinMax found[2];  // For closing the gaps, and of the worst key's indices.
  list.for_each([&](KeyIndex item) {
    if (item == kWorstItem) return;
    closed.include(item, found[0]);
    if (closed.is_worst(item)) found[1].include(index_of(item));
  });
  block_min_max(found, storage.min_max);
  closed.close(found[0]);
  sorter.run(BestFirstWithRepeats(halves[0], closed, halves[1], found[1], sorter.bins()), count,
             {0, wanted}, emit);
  return wanted;
}

}  // namespace jax_topk
