// Top-k of short rows of 32-bit entries, for k well under n.
//
// A key and its index need 64 bits, which triples the cost of a network. So the network runs on
// bare keys, and on a quarter of them, only to find a bound that little more than k entries meet.
#include "bitonic/lane_group.cuh"
#include "bitonic/network.cuh"
#include "pieces/vector.cuh"
#include "top_k.h"

namespace jax_topk {
namespace {

using Bits = uint32_t;
using Keys = uint32_t[kScreenedLaneEntries];
constexpr int kVectors = kScreenedLaneEntries / 4;
constexpr int kGroupSize = kScreenedLaneEntries / kScreenedListRegisters;
constexpr uint32_t kWorstKey = ~0u;

// Fewer than k groups beat the bound, which caps the survivors.
JAX_TOPK_SHARED int most_survivors(int k) { return kGroupSize * k; }
// Survivors, then winners. The count is odd so that neighbouring rows use different banks.
JAX_TOPK_SHARED int shared_words_per_row(int k) { return (most_survivors(k) + k) | 1; }

JAX_TOPK_DEVICE int index_of(int entry, LaneGroup group) {
  return (entry / 4 * group.lanes + group.member) * 4 + entry % 4;
}

// Entries past `length` get the worst key. Their indices are the highest, so they lose every tie.
JAX_TOPK_DEVICE void load_keys(const Bits* entries, int length, KeyCodec codec, LaneGroup group,
                               Keys& keys) {
  const uint32_t filler = codec.bits<Bits>(kWorstKey);
  if (is_vector_aligned(entries) && length % 4 == 0) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int first = index_of(4 * v, group);
      uint4 loaded{filler, filler, filler, filler};
      if (first < length) loaded = __ldg(reinterpret_cast<const uint4*>(entries + first));
#pragma unroll
      for (int place = 0; place < 4; ++place) keys[4 * v + place] = Vector<Bits>::of(loaded)[place];
    }
  } else {
#pragma unroll
    for (int entry = 0; entry < kScreenedLaneEntries; ++entry) {
      const int index = index_of(entry, group);
      keys[entry] = index < length ? __ldg(entries + index) : filler;
    }
  }
#pragma unroll
  for (uint32_t& key : keys) key = codec.key<Bits>(key);
}

// The k-th best of the groups' best keys: k entries or more are at least as good.
JAX_TOPK_DEVICE uint32_t find_bound(const Keys& keys, int k, ScreenedPlan plan) {
  uint32_t best[kScreenedListRegisters];
#pragma unroll
  for (int i = 0; i < kScreenedListRegisters; ++i) {
    best[i] = keys[i];
#pragma unroll
    for (int j = 1; j < kGroupSize; ++j) {
      best[i] = lesser(best[i], keys[i + j * kScreenedListRegisters]);
    }
  }
  sort_list(best, plan.list_lanes);
  merge_across_lanes(best, plan.list_lanes, plan.row_lanes);
  const uint32_t place = k - 1;
  uint32_t bound = best[0];
#pragma unroll
  for (int i = 1; i < kScreenedListRegisters; ++i) {
    if (i <= place % kScreenedListRegisters) bound = best[i];
  }
  return __shfl_sync(kAllLanes, bound,
                     (lane_id() & -plan.row_lanes) + place / kScreenedListRegisters);
}

// A bit for each entry whose key is under `limit`.
JAX_TOPK_DEVICE uint32_t entries_under(const Keys& keys, uint32_t limit) {
  uint32_t bits = 0;
#pragma unroll
  for (int entry = 0; entry < kScreenedLaneEntries; ++entry) {
    if (keys[entry] < limit) bits |= 1u << entry;
  }
  return bits;
}

// The `wanted` entries of `ties` that come first in the row.
JAX_TOPK_DEVICE uint32_t first_ties(uint32_t ties, int wanted, int lanes) {
  uint32_t kept = 0;
#pragma unroll 1
  for (int v = 0; v < kVectors && __any_sync(kAllLanes, wanted > 0); ++v) {
    const uint32_t here = ties & (0xFu << (4 * v));
    const PrefixSum sum = group_prefix_sum(__popc(here), lanes);
    uint32_t late = here;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (static_cast<int>(sum.before) + i < wanted) late &= late - 1;
    }
    kept |= here ^ late;
    wanted -= sum.total;
  }
  return kept;
}

// Lists the entries that meet the bound as words of key and index, and returns how many.
JAX_TOPK_DEVICE int list_survivors(const Keys& keys, uint32_t bound, int winners,
                                   const Bits* entries, KeyCodec codec, LaneGroup group,
                                   uint64_t* survivors) {
  uint32_t kept = bound == kWorstKey ? ~0u : entries_under(keys, bound + 1);
  PrefixSum slots = group_prefix_sum(__popc(kept), group.lanes);
  if (__any_sync(kAllLanes, bound == kWorstKey || slots.total > 2u * winners)) {
    const uint32_t better = entries_under(keys, bound);
    const int wanted = winners - group_prefix_sum(__popc(better), group.lanes).total;
    kept = better | first_ties(kept & ~better, wanted, group.lanes);
    slots = group_prefix_sum(__popc(kept), group.lanes);
  }
  // Registers cannot be indexed, so the few values needed are read again, from the cache.
  for (uint64_t* slot = survivors + slots.before; kept; ++slot) {
    *slot = index_of(pop_lowest_bit(kept), group);
  }
  __syncwarp();
#pragma unroll 1
  for (uint32_t slot = group.member; slot < slots.total; slot += group.lanes) {
    const auto index = static_cast<uint32_t>(survivors[slot]);
    survivors[slot] = uint64_t{codec.key<Bits>(__ldg(entries + index))} << 32 | index;
  }
  __syncwarp();
  return slots.total;
}

// Calls `place_word(place, word)` for each word, placed by its `Part`: all of it, or its index.
template <typename Part, typename Place>
JAX_TOPK_DEVICE void rank_by_counting(const uint64_t* words, int count, LaneGroup group,
                                      Place place_word) {
#pragma unroll 1
  for (int slot = group.member; slot < count; slot += group.lanes) {
    const uint64_t word = words[slot];
    int place = 0;
#pragma unroll 4
    for (int other = 0; other < count; ++other) {
      place += static_cast<Part>(words[other]) < static_cast<Part>(word);
    }
    place_word(place, word);
  }
}

__global__ void __launch_bounds__(kBitonicThreads)
    screened_top_k(TopKProblem problem, ScreenedPlan plan) {
  const LaneGroup group(plan.row_lanes);
  const Window window = group.window(problem);
  const Bits* entries = problem.entries<Bits>(group.row, window);
  const int winners = lesser(problem.k, window.length);
  uint64_t* survivors = reinterpret_cast<uint64_t*>(shared_memory()) +
                        group.row_in_block * shared_words_per_row(problem.k);
  const auto write = [&](int place, uint64_t word) {
    problem.write<Bits>(group.row * problem.k + place, problem.codec.bits<Bits>(word >> 32),
                        window.begin + static_cast<int32_t>(word));
  };

  Keys keys;
  load_keys(entries, window.length, problem.codec, group, keys);
  const uint32_t bound = find_bound(keys, problem.k, plan);
  const int count = list_survivors(keys, bound, winners, entries, problem.codec, group, survivors);

  uint64_t* best = survivors + most_survivors(problem.k);
  rank_by_counting<uint64_t>(survivors, count, group, [&](int place, uint64_t word) {
    if (place < winners) best[place] = word;
  });
  __syncwarp();
  if (problem.sorted) {
#pragma unroll 1
    for (int place = group.member; place < winners; place += group.lanes) write(place, best[place]);
  } else {
    rank_by_counting<uint32_t>(best, winners, group, write);
  }
  if (group.row < problem.rows) problem.pad<Bits>(group.row, winners + group.member, group.lanes);
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const ScreenedPlan& plan) {
  const int shared_bytes = shared_words_per_row(problem.k) * sizeof(uint64_t);
  stream.launch(screened_top_k, lane_group_launch(problem.rows, plan.row_lanes, shared_bytes),
                problem, plan);
}

}  // namespace jax_topk
