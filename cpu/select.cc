// The loops over entries have fixed lengths and no branches, so that the compiler vectorises them.
#include "select.h"

#include <algorithm>

// One copy for each width of vector, chosen when the library is loaded.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define JAX_TOPK_VECTORISED \
  __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define JAX_TOPK_VECTORISED
#endif

namespace jax_topk {
namespace {

constexpr int kBlock = 64;       // Entries tested at once.
constexpr int kGroupBlock = 16;  // Groups sampled at once.
constexpr int kMostSampleDepth = 32;
// Up to here, comparing all pairs beats a sort, whose branches cannot be predicted.
constexpr int kMostCounted = 32;

template <int kSize>
void sort_by_counting(Word* words, int64_t count) {
  Word padded[kSize];
  for (int i = 0; i < kSize; ++i) padded[i] = i < count ? words[i] : kWorstWord;
  for (int64_t i = 0; i < count; ++i) {
    int64_t place = 0;
#pragma GCC unroll 1
    for (int j = 0; j < kSize; ++j) place += padded[j] < padded[i];
    words[place] = padded[i];
  }
}

// Keeps the best k of at least as many words, and returns the worst key among them.
uint32_t keep_best_to_bound(Word* words, int64_t count, int64_t k) {
  keep_smallest(words, count, k);
  return high_half(*std::max_element(words, words + k));
}

// A key that at least k entries meet: the k-th best of about 2k groups' best keys. The groups are
// drawn from all over the row, so that a sorted row gives a tight bound too.
template <typename Bits>
uint32_t find_bound(const Bits* entries, int64_t length, KeyCodec codec, int64_t k, Word* words) {
  const int64_t groups = round_up<int64_t>(2 * k, kGroupBlock);
  const int64_t depth = lesser<int64_t>(length / groups, kMostSampleDepth);
  if (depth < 2) return ~0u;
  const int64_t stride = (length - groups) / (depth - 1);
  for (int64_t first = 0; first < groups; first += kGroupBlock) {
    uint32_t best[kGroupBlock];
    std::fill_n(best, kGroupBlock, ~0u);
    for (int64_t d = 0; d < depth; ++d) {
      const Bits* run = entries + d * stride + first;
#pragma GCC unroll 1
      for (int i = 0; i < kGroupBlock; ++i) best[i] = lesser(best[i], codec.key<Bits>(run[i]));
    }
    for (int i = 0; i < kGroupBlock; ++i) words[first + i] = make_word(best[i], first + i);
  }
  return keep_best_to_bound(words, groups, k);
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

template <typename Bits>
int64_t select_from(const Bits* entries, int64_t length, int64_t first_index, KeyCodec codec,
                    int64_t k, Word* words) {
  uint32_t bound = lesser<uint32_t>(find_bound(entries, length, codec, k, words), Bits(~0u));
  int64_t count = 0, first = 0;
  const auto word_at = [&](int64_t i) {
    return make_word(codec.key<Bits>(entries[i]), first_index + i);
  };
  for (; first + kBlock <= length; first += kBlock) {
    uint64_t passing = entries_meeting(entries + first, codec, bound) |
                       uint64_t{entries_meeting(entries + first + 32, codec, bound)} << 32;
    for (; passing; passing &= passing - 1) {
      words[count++] = word_at(first + __builtin_ctzll(passing));
    }
    if (count + kBlock <= selection_capacity(k)) continue;
    const uint32_t worst_kept = keep_best_to_bound(words, count, k);
    count = k;
    // Later entries lose ties, so they must now be strictly better.
    if (worst_kept == 0) return k;
    bound = worst_kept - 1;
  }
  for (; first < length; ++first) {
    words[count] = word_at(first);
    count += high_half(words[count]) <= bound;
  }
  keep_smallest(words, count, k);
  return lesser(count, k);
}

}  // namespace

JAX_TOPK_VECTORISED void sort_words(Word* words, int64_t count) {
  if (count <= kMostCounted / 2) return sort_by_counting<kMostCounted / 2>(words, count);
  if (count <= kMostCounted) return sort_by_counting<kMostCounted>(words, count);
  std::sort(words, words + count);
}

void keep_smallest(Word* words, int64_t count, int64_t k) {
  if (count <= k) return;
  if (count <= kMostCounted) return sort_words(words, count);
  std::nth_element(words, words + k, words + count);
}

JAX_TOPK_VECTORISED int64_t select_best(const void* entries, int element_bytes, int64_t length,
                                        int64_t first_index, KeyCodec codec, int64_t k,
                                        Word* words) {
  return with_element_bits(element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    return select_from(static_cast<const Bits*>(entries), length, first_index, codec, k, words);
  });
}

}  // namespace jax_topk
