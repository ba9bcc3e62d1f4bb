// An order-preserving map from a range of words to a few bins.
#pragma once

#include "select/row.cuh"

namespace jax_topk {

// The least shift that brings `span` under `bins`.
JAX_TOPK_DEVICE int shift_to_fit(uint64_t span, uint32_t bins) {
  const int shift = greater(0, (64 - __clzll(span)) - (32 - __clz(bins)));
  return shift + (static_cast<uint32_t>(span >> shift) >= bins);
}

// Bins are equal slices of the range, except that the worst key gets the last quarter to itself.
// That is where the ties of a constant, mostly zero or mostly masked row lie.
struct Binning {
  Word best, worst;
  Word first_tie;
  uint32_t first_tie_bin;
  int shift, tie_shift;

  JAX_TOPK_DEVICE Binning(Word best, Word worst, uint32_t bins) : best(best), worst(worst) {
    first_tie = greater(best, make_word(high_half(worst), 0));
    first_tie_bin = bins - bins / 4;
    shift = shift_to_fit(first_tie - best, first_tie_bin);
    tie_shift = shift_to_fit(low_half(worst) - low_half(first_tie), bins / 4);
  }

  JAX_TOPK_DEVICE bool covers(Word word) const { return word - best <= worst - best; }

  JAX_TOPK_DEVICE uint32_t bin(Word word) const {
    return high_half(word) == high_half(worst)
               ? first_tie_bin + ((low_half(word) - low_half(first_tie)) >> tie_shift)
               : static_cast<uint32_t>((word - best) >> shift);
  }

  // The ends of a bin that holds a word.
  JAX_TOPK_DEVICE void ends(uint32_t bin, Word& first, Word& last) const {
    const bool is_tie = bin >= first_tie_bin;
    const int width = is_tie ? tie_shift : shift;
    first = (is_tie ? first_tie : best) + (Word{is_tie ? bin - first_tie_bin : bin} << width);
    last = first + lesser((Word{1} << width) - 1, (is_tie ? worst : first_tie - 1) - first);
  }
};

}  // namespace jax_topk
