// Lanes fold any number of a row's vectors into one sorted list of their best entries.
#pragma once

#include <type_traits>

#include "arch/vector.cuh"
#include "collectives/lane_group.cuh"
#include "select/sorting_network.cuh"

namespace jax_topk {

// A KeyIndex, but half as wide for 16-bit entries.
template <typename Bits>
using KeyIndexOf = std::conditional_t<sizeof(Bits) == 2, uint32_t, uint64_t>;

template <typename Bits>
struct ShortRow {
  const Bits* entries;
  int length;
  KeyCodec codec;

  JAX_TOPK_DEVICE int vectors() const { return ceil_div(length, Vector<Bits>::kLength); }
};

// Sorts `list` and merges it into `best`, which the first one replaces.
template <typename Item, int kRegisters>
JAX_TOPK_DEVICE void fold_list(Item (&best)[kRegisters], Item (&list)[kRegisters], int list_lanes,
                               bool is_first) {
  sort_list(list, list_lanes);
  if (!is_first) return merge_best(best, list, list_lanes, 0);
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) best[i] = list[i];
}

template <typename Item>
JAX_TOPK_DEVICE Item swap_halves(Item item) {
  return item << (4 * sizeof(Item)) | item >> (4 * sizeof(Item));
}

template <typename Item, int kRegisters>
JAX_TOPK_DEVICE void order_by_index(Item (&best)[kRegisters], int k, int list_lanes) {
  const int first_place = (lane_id() & (list_lanes - 1)) * kRegisters;
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    best[i] = first_place + i < k ? swap_halves(best[i]) : ~Item{0};
  }
  sort_list(best, list_lanes);
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) best[i] = swap_halves(best[i]);
}

// What a lane reads in one step: a list's worth of entries, and at least one vector.
template <typename Bits, int kRegisters>
struct Batch {
  using Item = KeyIndexOf<Bits>;
  static constexpr int kLength = Vector<Bits>::kLength;
  static constexpr int kEntries = max(kRegisters, kLength);
  static constexpr int kVectors = kEntries / kLength;

  Vector<Bits> vectors[kVectors];

  // `first_of(v)` is where its v-th vector starts.
  template <typename FirstOf>
  JAX_TOPK_DEVICE void load(const ShortRow<Bits>& row, FirstOf first_of) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      vectors[v] = load_clipped(row.entries, first_of(v), row.length, 0);
    }
  }

  template <typename FirstOf>
  JAX_TOPK_DEVICE void pack(const ShortRow<Bits>& row, FirstOf first_of,
                            Item (&items)[kEntries / kRegisters][kRegisters]) const {
    const auto item = [&](int entry) -> Item& {
      return items[entry / kRegisters][entry % kRegisters];
    };
    int last = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint32_t index = first_of(v);
      last = max<int>(last, index);
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        if constexpr (sizeof(Bits) == 2) {
          const uint32_t keys = row.codec.key_pair(vectors[v].words[w]);
          const uint32_t indices = (index + 2 * w) * 0x10001u + 0x10000u;
          item(v * kLength + 2 * w) = __byte_perm(indices, keys, 0x5410);
          item(v * kLength + 2 * w + 1) = __byte_perm(indices, keys, 0x7632);
        } else {
          item(v * kLength + w) =
              Item{row.codec.template key<Bits>(vectors[v].words[w])} << 32 | (index + w);
        }
      }
    }
    if (last + kLength <= row.length) return;
#pragma unroll
    for (int entry = 0; entry < kEntries; ++entry) {
      if (first_of(entry / kLength) + entry % kLength >= row.length) item(entry) = ~Item{0};
    }
  }
};

// Leaves in `best` the best entries of the vectors that this list's lanes read. They are
// `vector_at(i)` for i under `count`, which a warp agrees on; later ones must lie past the row.
template <typename Bits, int kRegisters, typename VectorAt>
JAX_TOPK_DEVICE void fold_vectors(const ShortRow<Bits>& row, int count, VectorAt vector_at,
                                  LaneGroup group, int list_lanes,
                                  KeyIndexOf<Bits> (&best)[kRegisters]) {
  using Step = Batch<Bits, kRegisters>;
  constexpr int kLists = Step::kEntries / kRegisters;
  const int stride = group.lanes * Step::kVectors;
  int done = 0;
  const auto first_of = [&](int v) {
    return vector_at(done + v * group.lanes + group.member) * Step::kLength;
  };
  Step batch;
  batch.load(row, first_of);
#pragma unroll 1
  do {
    KeyIndexOf<Bits> lists[kLists][kRegisters];
    batch.pack(row, first_of, lists);
    done += stride;
    if (done < count) batch.load(row, first_of);
#pragma unroll
    for (int list = 0; list < kLists; ++list) {
      fold_list(best, lists[list], list_lanes, done == stride && list == 0);
    }
  } while (done < count);
}

// The same for whole vectors of 16-bit entries: an item is a vector's best key above its number.
template <int kRegisters>
JAX_TOPK_DEVICE void fold_vector_bests(const ShortRow<uint16_t>& row, LaneGroup group,
                                       int list_lanes, uint32_t (&best)[kRegisters]) {
  constexpr int kLength = Vector<uint16_t>::kLength;
  const int count = warp_max(row.vectors()), stride = group.lanes * kRegisters;
  const bool is_regular = is_vector_aligned(row.entries) && row.length % kLength == 0;
  const uint32_t filler = row.codec.bits<uint16_t>(0xFFFF), fillers = filler * 0x10001u;
  const auto item = [&](const Vector<uint16_t>& entries, uint32_t vector) {
    uint32_t least = row.codec.key_pair(entries.words[0]);
#pragma unroll
    for (int w = 1; w < 4; ++w) least = __vminu2(least, row.codec.key_pair(entries.words[w]));
    return min(__byte_perm(vector, least, 0x5410), __byte_perm(vector, least, 0x7610));
  };
  int done = 0;
#pragma unroll 1
  do {
    const auto vector = [&](int i) { return done + i * group.lanes + group.member; };
    uint32_t list[kRegisters];
    if (is_regular) {
      uint4 loaded[kRegisters];
#pragma unroll
      for (int i = 0; i < kRegisters; ++i) {
        loaded[i] = uint4{fillers, fillers, fillers, fillers};
        if (vector(i) * kLength < row.length)
          loaded[i] = __ldg(reinterpret_cast<const uint4*>(row.entries) + vector(i));
      }
#pragma unroll
      for (int i = 0; i < kRegisters; ++i)
        list[i] = item(Vector<uint16_t>::of(loaded[i]), vector(i));
    } else {
#pragma unroll
      for (int i = 0; i < kRegisters; ++i) {
        list[i] =
            item(load_clipped(row.entries, vector(i) * kLength, row.length, filler), vector(i));
      }
    }
    fold_list(best, list, list_lanes, done == 0);
    done += stride;
  } while (done < count);
}

}  // namespace jax_topk
