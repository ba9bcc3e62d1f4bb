// Sorting networks over registers and lanes. All sort ascending, which is best first.
//
// A list lies in kSize registers of each of `list_lanes` neighbouring lanes, the first lane holding
// the first kSize entries. Lane counts are powers of two, and the same throughout a warp.
#pragma once

#include "collectives/warp.cuh"

namespace jax_topk {

template <typename Item>
JAX_TOPK_DEVICE void order_pair(Item& first, Item& second) {
  if constexpr (sizeof(Item) == 4) {
    const Item least = min(first, second);
    second = max(first, second);
    first = least;
  } else {
    const bool swap = second < first;
    const Item least = swap ? second : first;
    second = swap ? first : second;
    first = least;
  }
}

// Batcher's odd-even merge of the two sorted halves of every kStride-th item of a span.
template <int kFirst, int kSpan, int kStride, typename Item, int kSize>
JAX_TOPK_DEVICE void merge_odd_even(Item (&items)[kSize]) {
  if constexpr (2 * kStride >= kSpan) {
    order_pair(items[kFirst], items[kFirst + kStride]);
  } else {
    merge_odd_even<kFirst, kSpan, 2 * kStride>(items);
    merge_odd_even<kFirst + kStride, kSpan, 2 * kStride>(items);
#pragma unroll
    for (int i = kStride; i + kStride < kSpan; i += 2 * kStride) {
      order_pair(items[kFirst + i], items[kFirst + i + kStride]);
    }
  }
}

// Size-optimal up to 8 items; 63 comparisons for 16, where the best known has 60.
template <int kFirst, int kSpan, typename Item, int kSize>
JAX_TOPK_DEVICE void sort_registers(Item (&items)[kSize]) {
  if constexpr (kSpan > 1) {
    sort_registers<kFirst, kSpan / 2>(items);
    sort_registers<kFirst + kSpan / 2, kSpan / 2>(items);
    merge_odd_even<kFirst, kSpan, 1>(items);
  }
}

template <typename Item>
JAX_TOPK_DEVICE Item keep_one(Item own, Item other, bool keep_max) {
  if constexpr (sizeof(Item) == 4) {
    return keep_max ? max(own, other) : min(own, other);
  } else {
    return (other < own) != keep_max ? other : own;
  }
}

// The items of lane `lane ^ lane_mask`, last first.
template <typename Item, int kSize>
JAX_TOPK_DEVICE void fetch_reversed(const Item (&items)[kSize], int lane_mask,
                                    Item (&reversed)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    reversed[i] = __shfl_xor_sync(kAllLanes, items[kSize - 1 - i], lane_mask);
  }
}

template <typename Item, int kSize>
JAX_TOPK_DEVICE void sort_bitonic_list(Item (&items)[kSize], int list_lanes) {
#pragma unroll 1
  for (int distance = list_lanes / 2; distance > 0; distance /= 2) {
    const bool is_later = lane_id() & distance;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      items[i] = keep_one(items[i], __shfl_xor_sync(kAllLanes, items[i], distance), is_later);
    }
  }
#pragma unroll
  for (int distance = kSize / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (!(i & distance)) order_pair(items[i], items[i + distance]);
    }
  }
}

template <typename Item, int kSize>
JAX_TOPK_DEVICE void sort_list(Item (&items)[kSize], int list_lanes) {
  sort_registers<0, kSize>(items);
#pragma unroll 1
  for (int half = 1; half < list_lanes; half *= 2) {
    Item mirror[kSize];
    fetch_reversed(items, 2 * half - 1, mirror);
    const bool is_later = lane_id() & half;
#pragma unroll
    for (int i = 0; i < kSize; ++i) items[i] = keep_one(items[i], mirror[i], is_later);
    sort_bitonic_list(items, half);
  }
}

// The top-k merge: the better of a[i] and b[last - i] are the best half of two sorted lists, and
// form a bitonic sequence. `other` is the list of the lanes `distance` away, or of these for 0.
template <typename Item, int kSize>
JAX_TOPK_DEVICE void merge_best(Item (&best)[kSize], const Item (&other)[kSize], int list_lanes,
                                int distance) {
  Item reversed[kSize];
  if (const int lane_mask = distance | (list_lanes - 1)) {
    fetch_reversed(other, lane_mask, reversed);
#pragma unroll
    for (int i = 0; i < kSize; ++i) best[i] = min(best[i], reversed[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kSize; ++i) best[i] = min(best[i], other[kSize - 1 - i]);
  }
  sort_bitonic_list(best, list_lanes);
}

// The butterfly: every list among `row_lanes` lanes becomes the best of them all.
template <typename Item, int kSize>
JAX_TOPK_DEVICE void merge_across_lanes(Item (&best)[kSize], int list_lanes, int row_lanes) {
#pragma unroll 1
  for (int distance = list_lanes; distance < row_lanes; distance *= 2) {
    merge_best(best, best, list_lanes, distance);
  }
}

}  // namespace jax_topk
