// The one read of a row: warps test tiles against a cutoff and keep what passes.
#pragma once

#include "select/row.cuh"
#include "select/tuning.h"

namespace jax_topk {

constexpr uint32_t kTileVectors = 32 * kTileDepth;

// Tests whole vectors against a cutoff that ends where a vector does, as `Sample::cutoff` gives.
template <typename Bits>
class VectorTest {
 public:
  JAX_TOPK_DEVICE VectorTest(const Row<Bits>& row, KeyIndex cutoff) {
    key_ = min<uint32_t>(key_of(cutoff), static_cast<Bits>(~0u));
    mask_ = row.problem.codec.template mask_of<Bits>(key_) * (sizeof(Bits) == 2 ? 0x10001u : 1);
    last_tied_vector_ = row.position(cutoff) / Vector<Bits>::kLength;
  }

  // A bit for each entry that passes.
  JAX_TOPK_DEVICE uint32_t operator()(const Vector<Bits>& entries, uint32_t vector) const {
    uint32_t bits = 0;
    if constexpr (sizeof(Bits) == 4) {
      const bool loses_ties = vector > last_tied_vector_;
#pragma unroll
      for (int place = 3; place >= 0; --place) {
        bits = shift_in_at_most(bits, entries[place] ^ mask_, key_ - loses_ties);
      }
      return loses_ties && key_ == 0 ? 0 : bits;
    } else {
      // On inverted keys, an entry passes if it is above `floor`.
      const int32_t floor = 0xFFFF - key_ - (vector <= last_tied_vector_);
      const uint32_t floors = floor * 0x10001u, negated = (-floor & 0xFFFF) * 0x10001u;
#pragma unroll
      for (int w = 3; w >= 0; --w) {
        const uint32_t raised = __vmaxu2(entries.words[w] ^ ~mask_, floors);
        bits = 4 * bits + __viaddmin_u16x2(raised, negated, 0x10001u);
      }
      return floor < 0 ? 0xFF : (bits | bits >> 15) & 0xFF;
    }
  }

 private:
  uint32_t key_, mask_, last_tied_vector_;
};

// `count` runs on past `capacity`, and the list is then incomplete.
struct GrowingList {
  KeyIndex* items;
  uint32_t* count;
  uint32_t capacity;

  // Finds room for `wanted` items. False if they do not fit.
  JAX_TOPK_DEVICE bool reserve(uint32_t wanted, KeyIndex*& room) const {
    // Where few lanes want room, their own atomics beat a prefix sum. Where all do, the compiler
    // makes one.
    const uint32_t first = wanted ? atomicAdd(count, wanted) : 0;
    room = items + first;
    return first + wanted <= capacity;
  }
};

// One lane's part of a tile. Sets of its entries are bit masks, a vector after another.
template <typename Bits>
struct Tile {
  static constexpr uint32_t kLength = Vector<Bits>::kLength;
  static constexpr uint32_t kVectorBits = (1u << kLength) - 1;

  uint32_t number;
  Vector<Bits> entries[kTileDepth];

  JAX_TOPK_DEVICE uint32_t vector(uint32_t depth) const {
    return number * kTileVectors + 32 * depth + lane_id();
  }

  JAX_TOPK_DEVICE bool is_inside(const Row<Bits>& row) const {
    return number * kTileVectors >= row.first_vector &&
           (number + 1) * kTileVectors <= row.first_vector + row.vectors;
  }

  JAX_TOPK_DEVICE void load(const Row<Bits>& row, uint32_t tile_number) {
    number = tile_number;
    const uint4* first = row.address_of(vector(0));
    if (is_inside(row)) {
#pragma unroll
      for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
        entries[depth] = Vector<Bits>::of(load_streaming(first + 32 * depth));
      }
    } else {
#pragma unroll
      for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
        if (!row.has_vector(vector(depth))) continue;
        entries[depth] = Vector<Bits>::of(load_streaming(first + 32 * depth));
      }
    }
  }

  JAX_TOPK_DEVICE uint32_t passing(const Row<Bits>& row, const VectorTest<Bits>& test) const {
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
      bits |= test(entries[depth], vector(depth)) << (kLength * depth);
    }
    if (is_inside(row)) return bits;
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
      if (!row.has_vector(vector(depth))) bits &= ~(kVectorBits << (kLength * depth));
    }
    return bits;
  }

  // Adds `pack(bits, position)` to the list for each chosen entry.
  template <typename List, typename Pack>
  JAX_TOPK_DEVICE void append(uint32_t chosen, const List& list, Pack pack) const {
    if (!__any_sync(kAllLanes, chosen)) return;
    KeyIndex* slot;
    if (!list.reserve(__popc(chosen), slot)) chosen = 0;
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
      const uint32_t (&words)[4] = entries[depth].words;
      const uint32_t first = vector(depth) * kLength;
      uint32_t here = chosen >> (kLength * depth) & kVectorBits;
      if constexpr (sizeof(Bits) == 4) {
#pragma unroll
        for (uint32_t place = 0; place < 4; ++place) {
          if (here >> place & 1) *slot++ = pack(words[place], first + place);
        }
      } else {
        // With twice the entries to a byte, a loop over the few that pass beats testing each.
        while (here) {
          const uint32_t place = pop_lowest_bit(here);
          const uint32_t bits =
              __byte_perm(place & 4 ? words[2] : words[0], place & 4 ? words[3] : words[1],
                          place % 4 * 0x22 + 0x10);
          *slot++ = pack(bits & 0xFFFF, first + place);
        }
      }
    }
  }
};

// As `Tile::append`, for the entries outside whole vectors. One block of a row calls it.
template <typename Bits, typename Pack>
JAX_TOPK_DEVICE void append_edges(const Row<Bits>& row, KeyIndex cutoff, GrowingList list,
                                  Pack pack) {
  if (row.vectors * row.kVectorLength == row.length()) return;
  row.for_each_edge([&](uint32_t bits, uint32_t position) {
    if (row.item(bits, position) > cutoff) return;
    const uint32_t slot = atomicAdd(list.count, 1u);
    if (slot < list.capacity) list.items[slot] = pack(bits, position);
  });
}

// A warp's way through a row, shared with `blocks` blocks. It always has one tile on its way.
template <typename Bits>
class TileReader {
 public:
  JAX_TOPK_DEVICE TileReader(const Row<Bits>& row, uint32_t block, uint32_t blocks)
      : row_(row), stride_(blocks * warp_count()) {
    // The shuffle shows the compiler that a warp agrees on its tiles.
    next_.load(row, block * warp_count() + __shfl_sync(kAllLanes, warp_id(), 0));
  }

  // Keeps the memory busy with up to 32 later tiles, while the block is at other work.
  JAX_TOPK_DEVICE void look_ahead(uint32_t tiles) const {
    const uint32_t first = (next_.number + (lane_id() + 1) * stride_) * kTileVectors;
    const uint32_t end = row_.first_vector + row_.vectors;
    if (lane_id() < tiles && first < end)
      prefetch(row_.address_of(first), min(kTileVectors, end - first));
  }

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) {
    const uint32_t tiles = ceil_div(row_.end, kTileVectors * Tile<Bits>::kLength);
#pragma unroll 1
    while (next_.number < tiles) {
      const Tile<Bits> tile = next_;
      next_.load(row_, tile.number + stride_);
      visit(tile);
    }
  }

 private:
  const Row<Bits>& row_;
  uint32_t stride_;
  Tile<Bits> next_{};
};

// For a `visit` that needs the registers of a second tile. The next one waits in the L2 cache.
template <typename Bits, typename Visit>
JAX_TOPK_DEVICE void for_each_tile_sparingly(const Row<Bits>& row, uint32_t block, uint32_t blocks,
                                             Visit visit) {
  const uint32_t stride = blocks * warp_count(), end = row.first_vector + row.vectors;
  Tile<Bits> tile{block * warp_count() + __shfl_sync(kAllLanes, warp_id(), 0)};
#pragma unroll 1
  for (uint32_t number = tile.number; number * kTileVectors < end; number += stride) {
    tile.load(row, number);
    const uint32_t next = (number + stride) * kTileVectors;
    if (lane_id() == 0 && next < end) prefetch(row.address_of(next), min(kTileVectors, end - next));
    visit(tile);
  }
}

}  // namespace jax_topk
