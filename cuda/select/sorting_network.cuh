// Sorting networks over registers and lanes. All sort ascending, which is best first.
//
// A list lies in kSize registers of each of `list_lanes` neighbouring lanes, the first lane holding
// the first kSize entries. Lane counts are powers of two, and the same throughout a warp.
#pragma once

#include "collectives/warp.cuh"

namespace jax_topk {

template <typename Word>
JAX_TOPK_DEVICE void order_pair(Word& first, Word& second) {
  if constexpr (sizeof(Word) == 4) {
    const Word least = lesser(first, second);
    second = greater(first, second);
    first = least;
  } else {
    const bool swap = second < first;
    const Word least = swap ? second : first;
    second = swap ? first : second;
    first = least;
  }
}

// Batcher's odd-even merge of the two sorted halves of every kStride-th word of a span.
template <int kFirst, int kSpan, int kStride, typename Word, int kSize>
JAX_TOPK_DEVICE void merge_odd_even(Word (&words)[kSize]) {
  if constexpr (2 * kStride >= kSpan) {
    order_pair(words[kFirst], words[kFirst + kStride]);
  } else {
    merge_odd_even<kFirst, kSpan, 2 * kStride>(words);
    merge_odd_even<kFirst + kStride, kSpan, 2 * kStride>(words);
#pragma unroll
    for (int i = kStride; i + kStride < kSpan; i += 2 * kStride) {
      order_pair(words[kFirst + i], words[kFirst + i + kStride]);
    }
  }
}

// Size-optimal up to 8 words; 63 comparisons for 16, where the best known has 60.
template <int kFirst, int kSpan, typename Word, int kSize>
JAX_TOPK_DEVICE void sort_registers(Word (&words)[kSize]) {
  if constexpr (kSpan > 1) {
    sort_registers<kFirst, kSpan / 2>(words);
    sort_registers<kFirst + kSpan / 2, kSpan / 2>(words);
    merge_odd_even<kFirst, kSpan, 1>(words);
  }
}

template <typename Word>
JAX_TOPK_DEVICE Word keep_one(Word own, Word other, bool keep_greater) {
  if constexpr (sizeof(Word) == 4) {
    return keep_greater ? greater(own, other) : lesser(own, other);
  } else {
    return (other < own) != keep_greater ? other : own;
  }
}

// The words of lane `lane ^ lane_mask`, last first.
template <typename Word, int kSize>
JAX_TOPK_DEVICE void fetch_reversed(const Word (&words)[kSize], int lane_mask,
                                    Word (&reversed)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    reversed[i] = __shfl_xor_sync(kAllLanes, words[kSize - 1 - i], lane_mask);
  }
}

template <typename Word, int kSize>
JAX_TOPK_DEVICE void sort_bitonic_list(Word (&words)[kSize], int list_lanes) {
#pragma unroll 1
  for (int distance = list_lanes / 2; distance > 0; distance /= 2) {
    const bool is_later = lane_id() & distance;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      words[i] = keep_one(words[i], __shfl_xor_sync(kAllLanes, words[i], distance), is_later);
    }
  }
#pragma unroll
  for (int distance = kSize / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (!(i & distance)) order_pair(words[i], words[i + distance]);
    }
  }
}

template <typename Word, int kSize>
JAX_TOPK_DEVICE void sort_list(Word (&words)[kSize], int list_lanes) {
  sort_registers<0, kSize>(words);
#pragma unroll 1
  for (int half = 1; half < list_lanes; half *= 2) {
    Word mirror[kSize];
    fetch_reversed(words, 2 * half - 1, mirror);
    const bool is_later = lane_id() & half;
#pragma unroll
    for (int i = 0; i < kSize; ++i) words[i] = keep_one(words[i], mirror[i], is_later);
    sort_bitonic_list(words, half);
  }
}

// The top-k merge: the better of a[i] and b[last - i] are the best half of two sorted lists, and
// form a bitonic sequence. `other` is the list of the lanes `distance` away, or of these for 0.
template <typename Word, int kSize>
JAX_TOPK_DEVICE void merge_best(Word (&best)[kSize], const Word (&other)[kSize], int list_lanes,
                                int distance) {
  Word reversed[kSize];
  if (const int lane_mask = distance | (list_lanes - 1)) {
    fetch_reversed(other, lane_mask, reversed);
#pragma unroll
    for (int i = 0; i < kSize; ++i) best[i] = lesser(best[i], reversed[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kSize; ++i) best[i] = lesser(best[i], other[kSize - 1 - i]);
  }
  sort_bitonic_list(best, list_lanes);
}

// The butterfly: every list among `row_lanes` lanes becomes the best of them all.
template <typename Word, int kSize>
JAX_TOPK_DEVICE void merge_across_lanes(Word (&best)[kSize], int list_lanes, int row_lanes) {
#pragma unroll 1
  for (int distance = list_lanes; distance < row_lanes; distance *= 2) {
    merge_best(best, best, list_lanes, distance);
  }
}

}  // namespace jax_topk
