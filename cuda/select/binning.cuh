// An order-preserving map from a range of items to a few bins.
#pragma once

#include "arch/instructions.cuh"
#include "common/key_index.h"

namespace jax_topk {

// The least shift that brings `span` under `bins`.
JAX_TOPK_DEVICE int shift_to_fit(uint64_t span, uint32_t bins) {
  const int shift = max(0, (64 - __clzll(span)) - (32 - __clz(bins)));
  return shift + (static_cast<uint32_t>(span >> shift) >= bins);
}

// Bins are equal slices of the range, except that the worst key gets the last quarter to itself.
// That is where the ties of a constant, mostly zero or mostly masked row lie.
struct Binning {
  KeyIndex best, worst;
  KeyIndex first_tie;
  uint32_t first_tie_bin;
  int shift, tie_shift;

  JAX_TOPK_DEVICE Binning(KeyIndex best, KeyIndex worst, uint32_t bins) : best(best), worst(worst) {
    first_tie = max(best, make_item(key_of(worst), 0));
    first_tie_bin = bins - bins / 4;
    shift = shift_to_fit(first_tie - best, first_tie_bin);
    tie_shift = shift_to_fit(index_of(worst) - index_of(first_tie), bins / 4);
  }

  JAX_TOPK_DEVICE bool covers(KeyIndex item) const { return item - best <= worst - best; }

  JAX_TOPK_DEVICE uint32_t bin(KeyIndex item) const {
    return key_of(item) == key_of(worst)
               ? first_tie_bin + ((index_of(item) - index_of(first_tie)) >> tie_shift)
               : static_cast<uint32_t>((item - best) >> shift);
  }

  // The ends of a bin that holds an item.
  JAX_TOPK_DEVICE void ends(uint32_t bin, KeyIndex& first, KeyIndex& last) const {
    const bool is_tie = bin >= first_tie_bin;
    const int width = is_tie ? tie_shift : shift;
    first = (is_tie ? first_tie : best) + (KeyIndex{is_tie ? bin - first_tie_bin : bin} << width);
    last = first + min((KeyIndex{1} << width) - 1, (is_tie ? worst : first_tie - 1) - first);
  }
};

}  // namespace jax_topk
