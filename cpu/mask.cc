// top_k_mask: a thread marks a row's winners, which it never has to sort.
#include "mask.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "abreast.h"
#include "select.h"
#include "tuning.h"
#include "vectorised.h"

namespace jax_topk {
namespace {

// The winners are the entries with a smaller key, and the first `ties` of those with this one.
struct Threshold {
  uint32_t key;
  int32_t ties;
};

// Each pass at least halves the range of keys, and shrinks it to keys that occur.
template <typename Keys>
Threshold bisect(Keys key_at, int32_t length, int32_t k) {
  uint32_t low = ~0u, high = 0;
  for (int32_t i = 0; i < length; ++i) low = min(low, key_at(i)), high = max(high, key_at(i));
  int32_t under_low = 0;
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    // Less `middle + 1`, the keys above it wrap round to come before the rest.
    uint32_t next = ~0u, previous = 0;
    int32_t up_to_middle = 0;
    for (int32_t i = 0; i < length; ++i) {
      const uint32_t key = key_at(i), wrapped = key - (middle + 1);
      up_to_middle += key <= middle, next = min(next, wrapped), previous = max(previous, wrapped);
    }
    if (up_to_middle == k) return {middle + 1, 0};
    if (up_to_middle > k) {
      high = previous + (middle + 1);
    } else {
      low = next + (middle + 1), under_low = up_to_middle;
    }
  }
  return {low, k - under_low};
}

template <typename Keys>
int32_t end_of_winning_ties(Keys key_at, int32_t length, Threshold threshold) {
  constexpr int kBlock = 16;
  int32_t end = 0, left = threshold.ties;
  for (; left > 0 && length - end >= kBlock; end += kBlock) {
    int32_t ties = 0;
#pragma GCC unroll 1
    for (int i = 0; i < kBlock; ++i) ties += key_at(end + i) == threshold.key;
    if (ties > left) break;
    left -= ties;
  }
  for (; left > 0; ++end) left -= key_at(end) == threshold.key;
  return end;
}

template <typename Bits>
void mark_many(const Bits* entries, int32_t length, KeyCodec codec, int32_t k,
               uint8_t* __restrict mask) {
  const auto key_at = [=](int32_t i) { return codec.key<Bits>(entries[i]); };
  const Threshold threshold = bisect(key_at, length, k);
  const int32_t end = end_of_winning_ties(key_at, length, threshold);
  for (int32_t i = 0; i < length; ++i) {
    mask[i] = (key_at(i) < threshold.key) | ((key_at(i) == threshold.key) & (i < end));
  }
}

template <typename Bits>
void mark_few(const Bits* entries, int32_t length, KeyCodec codec, int32_t k, uint8_t* mask,
              std::vector<KeyIndex>& items) {
  items.resize(max<int64_t>(items.size(), selection_capacity(k)));
  select_best(entries, length, 0, codec, k, items.data());
  std::for_each_n(items.data(), k, [=](KeyIndex item) { mask[index_of(item)] = 1; });
}

JAX_TOPK_VECTORISED void mask_rows(const MaskProblem& problem, int64_t first, int64_t end) {
  const TopKProblem& input = problem.input;
  std::fill(problem.mask + first * input.n, problem.mask + end * input.n, 0);
  std::vector<KeyIndex> items;  // No workspace can be sized for a k that comes with the data.
  with_element_bits(input.element_bytes, [&](auto bits) {
    for (int64_t row = first; row < end; ++row) {
      const Window window = input.window(row);
      const int32_t k = min(problem.k(row), window.length);
      const auto* entries = input.entries<decltype(bits)>(row, window);
      uint8_t* mask = problem.mask + row * input.n + window.begin;
      if (k <= 0) continue;
      if (k <= window.length / kMinRowOverMarkedFew) {
        mark_few(entries, window.length, input.codec, k, mask, items);
      } else {
        mark_many(entries, window.length, input.codec, k, mask);
      }
    }
  });
}

}  // namespace

void cpu_top_k_mask(const MaskProblem& given, const Workers& workers) {
  MaskProblem problem = given;
  TopKProblem& input = problem.input;
  const int32_t* ks_end = problem.ks + (problem.shares_k ? 1 : input.rows);
  input.k = clamp<int32_t>(
      std::reduce(problem.ks, ks_end, 0, [](int32_t a, int32_t b) { return max(a, b); }), 1,
      input.n);
  if (goes_abreast(input) && input.n * input.k <= kMaxMaskStepsInALane)
    return mask_abreast(problem, workers);
  workers.for_each_row(input.rows, input.n,
                       [&](int64_t first, int64_t end) { mask_rows(problem, first, end); });
}

}  // namespace jax_topk
