// One call of top-k, as every kernel sees it.
#pragma once

#include "common/keys.h"

namespace jax_topk {

// The part of a row that competes.
struct Window {
  int32_t begin;
  int32_t length;
};

// Under vmap, many rows of the results may read one of the operand: each of its `rows` is read
// `repeats` times running, and then all over again.
struct SharedRows {
  uint32_t rows = 0;  // 0 where every row has its own.
  uint32_t repeats = 1;
  uint32_t first = 0;  // Of a slice, in the whole results.

  JAX_TOPK_HOST_DEVICE int64_t source_of(int64_t row) const {
    return rows ? (first + static_cast<uint32_t>(row)) / repeats % rows : row;
  }
};

struct TopKShape {
  int64_t rows;
  int32_t n;
  int32_t k;  // From 1 to n.
  int32_t element_bytes;
  bool sorted;
  bool ragged;
  int64_t workspace_bytes;  // For each row; a multiple of 16.
  SharedRows shared_rows;

  int64_t row_bytes() const { return int64_t{n} * element_bytes; }
};

struct TopKProblem : TopKShape {
  KeyCodec codec;
  const void* operand;
  const int32_t* starts;   // Null: 0.
  const int32_t* lengths;  // Null: the rest of the row.
  void* values;
  int32_t* indices;
  unsigned char* workspace;
  uint32_t sample_seed;  // Where a GPU samples the rows.

  JAX_TOPK_HOST_DEVICE Window window(int64_t row) const {
    if (!starts && !lengths) return {0, n};
    const int64_t start = starts ? starts[row] : 0;
    const int64_t begin = clamp<int64_t>(start, 0, n);
    const int64_t end = lengths ? clamp<int64_t>(start + lengths[row], begin, n) : n;
    return {static_cast<int32_t>(begin), static_cast<int32_t>(end - begin)};
  }

  template <typename Bits>
  JAX_TOPK_HOST_DEVICE const Bits* entries(int64_t row, Window window) const {
    return static_cast<const Bits*>(operand) + shared_rows.source_of(row) * n + window.begin;
  }

  // `slot` counts through the whole result: row * k + place.
  template <typename Bits>
  JAX_TOPK_HOST_DEVICE void write(int64_t slot, uint32_t bits, int32_t index) const {
    static_cast<Bits*>(values)[slot] = static_cast<Bits>(bits);
    indices[slot] = index;
  }

  // Pads the places of `row` from `first` on, `step` apart.
  template <typename Bits>
  JAX_TOPK_HOST_DEVICE void pad(int64_t row, uint32_t first, uint32_t step) const {
    for (uint32_t place = first; place < static_cast<uint32_t>(k); place += step) {
      write<Bits>(row * k + place, codec.padding, -1);
    }
  }
};

}  // namespace jax_topk
