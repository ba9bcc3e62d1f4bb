// The loops over entries have fixed lengths and no branches, so that the compiler vectorises them.
#include "select.h"

#include <algorithm>

#include "tuning.h"
#include "vectorised.h"

namespace jax_topk {
namespace {

constexpr int kBlock = 64;       // Entries tested at once.
constexpr int kGroupBlock = 16;  // Groups sampled at once.

template <int kSize>
void sort_by_counting(KeyIndex* items, int64_t count) {
  KeyIndex padded[kSize];
  for (int i = 0; i < kSize; ++i) padded[i] = i < count ? items[i] : kWorstItem;
  uint8_t taken[kSize] = {};  // Items that repeat find the same place.
  for (int64_t i = 0; i < count; ++i) {
    int64_t place = 0;
#pragma GCC unroll 1
    for (int j = 0; j < kSize; ++j) place += padded[j] < padded[i];
    items[place + taken[place]++] = padded[i];
  }
}

// Each item meets all the earlier ones, so that no branch depends on the items.
void sort_by_inserting(KeyIndex* items, int64_t count) {
  for (int64_t i = 1; i < count; ++i) {
    KeyIndex item = items[i];
    for (int64_t j = 0; j < i; ++j) {
      const KeyIndex other = items[j];
      items[j] = min(item, other);
      item = max(item, other);
    }
    items[i] = item;
  }
}

// Moves the items that are better than a pivot to the front, and counts them. It has no branch
// to mispredict, which is where std::sort and std::nth_element spend their time.
int64_t partition(KeyIndex* items, int64_t count) {
  const KeyIndex a = items[count / 4], b = items[count / 2], c = items[count - count / 4];
  const KeyIndex pivot = max(min(a, b), min(max(a, b), c));
  int64_t better = 0;
  for (int64_t i = 0; i < count; ++i) {
    const KeyIndex item = items[i];
    items[i] = items[better];
    items[better] = item;
    better += item < pivot;
  }
  return better;
}

// An uneven partition uses up a chance. With none left the library takes over, and bounds the time.
bool is_out_of_luck(int64_t better, int64_t count, int& chances) {
  return min(better, count - better) < count / 8 && --chances < 0;
}

__attribute__((noinline)) void quicksort(KeyIndex* items, int64_t count, int chances) {
  while (count > kMaxCounted) {
    const int64_t better = partition(items, count);
    if (is_out_of_luck(better, count, chances)) return std::sort(items, items + count);
    quicksort(items, better, chances);
    items += better;
    count -= better;
  }
  sort_items(items, count);
}

// A key that at least k entries meet: the k-th best of about 2k groups' best keys. The groups are
// drawn from all over the row, so that a sorted row gives a tight bound too.
template <typename Bits>
uint32_t find_bound(const Bits* entries, int64_t length, KeyCodec codec, int64_t k,
                    KeyIndex* items) {
  const int64_t groups = round_up<int64_t>(2 * k, kGroupBlock);
  const int64_t depth = min<int64_t>(length / groups, kMaxSampleDepth);
  if (depth < 2) return ~0u;
  const int64_t stride = (length - groups) / (depth - 1);
  for (int64_t first = 0; first < groups; first += kGroupBlock) {
    uint32_t best[kGroupBlock];
    std::fill_n(best, kGroupBlock, ~0u);
    for (int64_t d = 0; d < depth; ++d) {
      const Bits* run = entries + d * stride + first;
#pragma GCC unroll 1
      for (int i = 0; i < kGroupBlock; ++i) best[i] = min(best[i], codec.key<Bits>(run[i]));
    }
    for (int i = 0; i < kGroupBlock; ++i) items[first + i] = make_item(best[i], first + i);
  }
  return key_of(keep_best_to_bound(items, groups, k));
}

// A bit for each of 32 entries.
template <typename Bits>
uint32_t entries_meeting(const Bits* entries, KeyCodec codec, uint32_t bound) {
  static constexpr struct Places {
    uint32_t bit[32] = {};
    constexpr Places() {
      for (int i = 0; i < 32; ++i) bit[i] = 1u << i;
    }
  } kPlaces;
  const uint32_t mask = codec.mask_of<Bits>(bound);
  uint32_t bits = 0;
#pragma GCC unroll 1
  for (int i = 0; i < 32; ++i) bits |= -uint32_t{(entries[i] ^ mask) <= bound} & kPlaces.bit[i];
  return bits;
}

}  // namespace

JAX_TOPK_VECTORISED void sort_items(KeyIndex* items, int64_t count) {
  if (std::is_sorted(items, items + count)) return;
  if (count <= kMaxInserted) return sort_by_inserting(items, count);
  if (count <= kMaxCounted / 2) return sort_by_counting<kMaxCounted / 2>(items, count);
  if (count <= kMaxCounted) return sort_by_counting<kMaxCounted>(items, count);
  quicksort(items, count, kMaxUnevenPartitions);
}

void keep_smallest(KeyIndex* items, int64_t count, int64_t k) {
  if (count <= k) return;
  if (k == 1) {
    KeyIndex best = items[0];
    for (int64_t i = 1; i < count; ++i) best = min(best, items[i]);
    items[0] = best;
    return;
  }
  if (std::is_sorted(items, items + count)) return;
  for (int chances = kMaxUnevenPartitions; k > 0;) {
    if (count <= kMaxCounted) return sort_items(items, count);
    const int64_t better = partition(items, count);
    if (is_out_of_luck(better, count, chances)) {
      return std::nth_element(items, items + k, items + count);
    }
    if (better > k) {
      count = better;
    } else {
      items += better;
      count -= better;
      k -= better;
    }
  }
}

KeyIndex keep_best_to_bound(KeyIndex* items, int64_t count, int64_t k) {
  keep_smallest(items, count, k);
  return *std::max_element(items, items + k);
}

int64_t sort_smallest(KeyIndex* items, int64_t count, int64_t k) {
  if (count > kMaxCounted) keep_smallest(items, count, k);
  sort_items(items, count > kMaxCounted ? min(count, k) : count);
  return min(count, k);
}

template <typename Bits>
JAX_TOPK_VECTORISED int64_t select_best(const Bits* entries, int64_t length, int64_t first_index,
                                        KeyCodec codec, int64_t k, KeyIndex* items) {
  constexpr uint32_t kWorstKey = ~0u >> (32 - 8 * sizeof(Bits));
  uint32_t bound = min(find_bound(entries, length, codec, k, items), kWorstKey);
  int64_t count = 0, first = 0;
  const auto item_at = [&](int64_t i) {
    return make_item(codec.key<Bits>(entries[i]), first_index + i);
  };
  for (; first + kBlock <= length; first += kBlock) {
    uint64_t passing = entries_meeting(entries + first, codec, bound) |
                       uint64_t{entries_meeting(entries + first + 32, codec, bound)} << 32;
    for (; passing; passing &= passing - 1) {
      items[count++] = item_at(first + __builtin_ctzll(passing));
    }
    if (count + kBlock <= selection_capacity(k)) continue;
    const uint32_t worst_kept = key_of(keep_best_to_bound(items, count, k));
    count = k;
    // Later entries lose ties, so they must now be strictly better.
    if (worst_kept == 0) return k;
    bound = worst_kept - 1;
  }
  for (; first < length; ++first) {
    items[count] = item_at(first);
    count += key_of(items[count]) <= bound;
  }
  keep_smallest(items, count, k);
  return min(count, k);
}

template int64_t select_best(const uint16_t*, int64_t, int64_t, KeyCodec, int64_t, KeyIndex*);
template int64_t select_best(const uint32_t*, int64_t, int64_t, KeyCodec, int64_t, KeyIndex*);
template int64_t select_best(const Score*, int64_t, int64_t, KeyCodec, int64_t, KeyIndex*);

}  // namespace jax_topk
