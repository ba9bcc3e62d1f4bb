// A block's sample of a row, and the cutoffs that it suggests. include/sampling.h has the scheme.
#pragma once

#include "sampled/descent.cuh"

namespace jax_topk {

template <typename Bits>
class Sample {
 public:
  static constexpr int kLength = Vector<Bits>::kLength;

  JAX_TOPK_DEVICE Sample(const Row<Bits>& row, uint32_t most_depth, BlockScratch& scratch)
      : scratch_(scratch) {
    const Strata strata(row.vectors, row.length(), row.winners, blockDim.x, most_depth);
    is_drawn_ = threadIdx.x < strata.threads;
    depth_ = strata.depth;
    expected_ = static_cast<float>(strata.threads * strata.depth * kLength) * row.winners /
                static_cast<float>(row.length());
    if (is_drawn_) draw(row, strata);
    all_ = bracket_all(*this, strata.threads * kLength, scratch);
  }

  JAX_TOPK_DEVICE uint32_t groups() const { return all_.inside; }
  // How many of the sampled entries should be winners.
  JAX_TOPK_DEVICE float expected() const { return expected_; }
  // How many groups should hold one: winners that share a group count once.
  JAX_TOPK_DEVICE float expected_groups() const {
    return expected_ * (1 - 0.5f * (1 - 1.0f / depth_) * expected_ / greater(1u, groups()));
  }

  // A word that about `rank` groups are as good as, and no fewer.
  JAX_TOPK_DEVICE Word cutoff(float rank) const {
    if (rank >= groups()) return kWorstWord;
    const uint32_t whole = greater(1u, static_cast<uint32_t>(rank));
    return descend(*this, all_, whole, whole + rank_tolerance(whole), scratch_).worst;
  }

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
    if (!is_drawn_) return;
#pragma unroll
    for (int place = 0; place < kLength; ++place) visit(best_[place]);
  }

 private:
  JAX_TOPK_DEVICE void draw(const Row<Bits>& row, const Strata& strata) {
    constexpr int kInFlight = sizeof(Bits);  // Fewer where the groups take more registers.
#pragma unroll
    for (Word& best : best_) best = kWorstWord;
#pragma unroll 1
    for (uint32_t done = 0; done < strata.depth; done += kInFlight) {
      uint32_t vectors[kInFlight];
      uint4 loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (done + i >= strata.depth) break;
        vectors[i] = row.first_vector + strata.vector((done + i) * strata.threads + threadIdx.x);
        loaded[i] = load_streaming(row.address_of(vectors[i]));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (done + i >= strata.depth) break;
#pragma unroll
        for (int place = 0; place < kLength; ++place) {
          const uint32_t bits = Vector<Bits>::of(loaded[i])[place];
          best_[place] = lesser(best_[place], row.word(bits, vectors[i] * kLength + place));
        }
      }
    }
  }

  BlockScratch& scratch_;
  Word best_[kLength];
  bool is_drawn_;
  uint32_t depth_;
  float expected_;
  Bracket all_;
};

}  // namespace jax_topk
