// A block puts the first few of a list of words in order: into buckets by a histogram, then within
// each bucket by counting. An `Order` says which words take part, their bins and their sequence.
#pragma once

#include "select/radix_select.cuh"

namespace jax_topk {

struct BestFirst {
  Binning binning;

  JAX_TOPK_DEVICE bool includes(Word) const { return true; }
  JAX_TOPK_DEVICE uint32_t bin(Word word) const { return binning.bin(word); }
  JAX_TOPK_DEVICE static bool precedes(Word a, Word b) { return a < b; }
};

// The words up to `cutoff`, by position.
struct ByPosition {
  Word cutoff;
  uint32_t least;
  int shift;

  JAX_TOPK_DEVICE ByPosition(Word cutoff, Extent low_halves, uint32_t bins)
      : cutoff(cutoff),
        least(low_halves.least),
        shift(shift_to_fit(low_halves.most - low_halves.least, bins)) {}

  JAX_TOPK_DEVICE bool includes(Word word) const { return word <= cutoff; }
  JAX_TOPK_DEVICE uint32_t bin(Word word) const { return (low_half(word) - least) >> shift; }
  JAX_TOPK_DEVICE static bool precedes(Word a, Word b) { return low_half(a) < low_half(b); }
};

JAX_TOPK_DEVICE Word* candidate_words(SharedLayout layout) {
  return reinterpret_cast<Word*>(shared_memory() + layout.candidates_offset());
}

class BucketSort {
 public:
  // A barrier must come before `run`.
  JAX_TOPK_DEVICE explicit BucketSort(SharedLayout layout)
      : bin_count_(layout.sort_bins),
        bins_(reinterpret_cast<uint32_t*>(shared_memory() + layout.bins_offset())),
        words_(candidate_words(layout)),
        buckets_(reinterpret_cast<Word*>(shared_memory() + layout.buckets_offset())) {
    clear_words(bins_, bin_count_);
  }

  JAX_TOPK_DEVICE Word* words() const { return words_; }
  JAX_TOPK_DEVICE uint32_t bins() const { return bin_count_; }

  // Calls `emit(place, word)` for the first `wanted` words. At least that many must take part.
  // `emit` may overwrite `words()[place]`.
  template <typename Order, typename Emit>
  JAX_TOPK_DEVICE void run(const Order& order, uint32_t count, uint32_t wanted, Emit emit) const {
    BlockScratch& scratch = BlockScratch::get();
    const SharedList list{words_, count};
    list.for_each([&](Word word) {
      atomicAdd(&bins_[order.includes(word) ? order.bin(word) : bin_count_], 1u);
    });
    __syncthreads();
    if (__syncthreads_or(place_buckets(wanted, scratch))) {
      sort_by_network(order, count);
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < wanted; i += blockDim.x) emit(i, words_[i]);
      return;
    }

    const uint32_t bucketed = scratch.bucketed;
    if (threadIdx.x < kBucketOverrun) buckets_[bucketed + threadIdx.x] = kWorstWord;
    list.for_each([&](Word word) {
      if (!order.includes(word)) return;
      const uint32_t slot = atomicAdd(&bins_[order.bin(word)], 1u);
      if (slot < bucketed) buckets_[slot] = word;
    });
    __syncthreads();

    // Each bin now holds its bucket's end, which is the next one's start.
    SharedList{buckets_, bucketed}.for_each([&](Word word) {
      const uint32_t bin = order.bin(word), end = bins_[bin];
      uint32_t place = bin ? bins_[bin - 1] : 0;
      // Words of later buckets never precede this one, so the count may run on past the end.
#pragma unroll 1
      for (uint32_t other = place; other < end; other += kBucketOverrun + 1) {
#pragma unroll
        for (int i = 0; i <= kBucketOverrun; ++i)
          place += Order::precedes(buckets_[other + i], word);
      }
      if (place < wanted) emit(place, word);
    });
  }

 private:
  // Turns counts into starts, notes where the last wanted bucket ends, and tells whether this
  // thread saw a wanted bucket that is too large.
  JAX_TOPK_DEVICE bool place_buckets(uint32_t wanted, BlockScratch& scratch) const {
    uint4* quads = reinterpret_cast<uint4*>(bins_);
    const uint32_t each = greater(1u, bin_count_ / 4 >> (__ffs(blockDim.x) - 1));
    const uint32_t first = threadIdx.x * each, end = lesser(first + each, bin_count_ / 4);
    uint32_t sum = 0;
#pragma unroll 1
    for (uint32_t i = first; i < end; ++i) sum += quads[i].x + quads[i].y + quads[i].z + quads[i].w;
    uint32_t start = block_prefix_sum(sum, scratch.sums).before, largest = 0, wanted_end = 0;
    const auto place = [&](uint32_t size) {
      const uint32_t own = start;
      start += size;
      if (own < wanted) largest = greater(largest, size), wanted_end = start;
      return own;
    };
#pragma unroll 1
    for (uint32_t i = first; i < end; ++i) {
      const uint4 sizes = quads[i];
      quads[i] = uint4{place(sizes.x), place(sizes.y), place(sizes.z), place(sizes.w)};
    }
    if (wanted_end >= wanted) scratch.bucketed = wanted_end;
    return largest > kLargestBucket;
  }

  // A bitonic sort in place. Every exchange sends the later word up, so no padding is needed.
  template <typename Order>
  JAX_TOPK_DEVICE void sort_by_network(const Order& order, uint32_t count) const {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      if (!order.includes(words_[i])) words_[i] = kWorstWord;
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
          const Word a = words_[i], b = words_[j];
          if (Order::precedes(b, a)) words_[i] = b, words_[j] = a;
        }
        __syncthreads();
      }
    }
  }

  uint32_t bin_count_;
  uint32_t* bins_;
  Word* words_;
  Word* buckets_;
};

}  // namespace jax_topk
