// A lane's share of a run of entries, held as keys in registers.
#pragma once

#include "arch/vector.cuh"
#include "collectives/warp.cuh"
#include "common/keys.h"

namespace jax_topk {

// Lanes take turns a vector at a time. Sets of a lane's entries are bit masks.
template <typename Bits, int kEntries>
struct LaneKeys {
  static constexpr int kLength = Vector<Bits>::kLength;
  static constexpr uint32_t kWorst = static_cast<Bits>(~0u);

  uint32_t keys[kEntries];

  JAX_TOPK_DEVICE static int row_index(uint32_t entry, int member, int lanes) {
    return (entry / kLength * lanes + member) * kLength + entry % kLength;
  }

  // Entries past `length` get the worst key. Their indices are the highest, so they lose every tie.
  JAX_TOPK_DEVICE void load(const Bits* entries, int length, KeyCodec codec, int member,
                            int lanes) {
    const uint32_t filler = codec.bits<Bits>(kWorst);
    if (is_vector_aligned(entries) && length >= kEntries * lanes) {
      load_vectors(entries, member, lanes, 0, [](int) { return true; });
    } else if (is_vector_aligned(entries) && length % kLength == 0) {
      load_vectors(entries, member, lanes, filler, [&](int index) { return index < length; });
    } else {
#pragma unroll
      for (int entry = 0; entry < kEntries; ++entry) {
        const int index = row_index(entry, member, lanes);
        keys[entry] = index < length ? __ldg(entries + index) : filler;
      }
    }
#pragma unroll
    for (uint32_t& key : keys) key = codec.key<Bits>(key);
  }

  JAX_TOPK_DEVICE uint32_t up_to(uint32_t limit) const {
    uint32_t bits = 0;
#pragma unroll
    for (int entry = kEntries - 1; entry >= 0; --entry)
      bits = shift_in_at_most(bits, keys[entry], limit);
    return bits;
  }

  JAX_TOPK_DEVICE uint32_t under(uint32_t limit) const { return limit ? up_to(limit - 1) : 0; }

  // The `wanted` entries of `ties` that come first among `lanes` lanes.
  JAX_TOPK_DEVICE static uint32_t first_ties(uint32_t ties, int wanted, int lanes) {
    uint32_t kept = 0;
#pragma unroll 1
    for (uint32_t vector = (1u << kLength) - 1; vector && __any_sync(kAllLanes, wanted > 0);
         vector <<= kLength) {
      const PrefixSum sum = group_prefix_sum(__popc(ties & vector), lanes);
      uint32_t late = ties & vector;
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (static_cast<int>(sum.before) + i < wanted) late &= late - 1;
      }
      kept |= (ties & vector) ^ late;
      wanted -= sum.total;
    }
    return kept;
  }

 private:
  template <typename Exists>
  JAX_TOPK_DEVICE void load_vectors(const Bits* entries, int member, int lanes, uint32_t filler,
                                    Exists exists) {
    const uint32_t word = sizeof(Bits) == 2 ? filler * 0x10001u : filler;
    const uint4* vectors = reinterpret_cast<const uint4*>(entries) + member;
#pragma unroll
    for (int first = 0; first < kEntries; first += kLength) {
      uint4 loaded{word, word, word, word};
      if (exists(row_index(first, member, lanes)))
        loaded = __ldg(vectors + first / kLength * lanes);
#pragma unroll
      for (int place = 0; place < kLength; ++place)
        keys[first + place] = Vector<Bits>::of(loaded)[place];
    }
  }
};

}  // namespace jax_topk
