// What one block needs to sample a row, select among items and order them.
#pragma once

#include "select/radix_select.cuh"

namespace jax_topk {

struct alignas(8) BucketEdge {
  uint32_t bin, place;
};

struct SelectStorage {
  RadixSelect<Block>::Storage select;
  MinMaxStorage min_max;
  ScanStorage scan;
  uint32_t listed;                       // The length of the block's list of candidates.
  BucketEdge first_bucket, last_bucket;  // Those that BucketSort has to order.

  // A barrier must follow.
  JAX_TOPK_DEVICE SelectStorage& reset() {
    clear(&select.histograms);
    if (threadIdx.x == 0) listed = 0;
    return *this;
  }
};

// A range around all the items of `source`, which has `count`.
template <typename Source>
JAX_TOPK_DEVICE KeyRange range_of_all(const Source& source, uint32_t count,
                                      SelectStorage& storage) {
  MinMax keys[1];
  source.for_each([&](KeyIndex item) { keys[0].include(key_of(item)); });
  block_min_max(keys, storage.min_max);
  return range_of(keys[0], count);
}

// Narrows `range`, which holds the item of `rank`, until from `rank` to `limit` items reach its
// end.
template <typename Source>
JAX_TOPK_DEVICE KeyRange select_rank(const Source& source, KeyRange range, uint32_t rank,
                                     uint32_t limit, SelectStorage& storage) {
  return RadixSelect<Block>(storage.select).narrow({}, source, ByCount{}, range, rank, limit);
}

}  // namespace jax_topk
