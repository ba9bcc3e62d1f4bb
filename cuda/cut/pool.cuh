// The words among which a row's cut is sought: the best few, listed in the team's shared memory
// during one read, or else all, read again each time.
#pragma once

#include "cut/tally.cuh"
#include "sampled/filter.cuh"
#include "sampled/sample.cuh"

namespace jax_topk {

struct WordRange {
  Word first, last;

  JAX_TOPK_DEVICE bool holds(Word word) const { return word >= first && word <= last; }
};

template <typename Bits>
class Pool {
 public:
  // Words outside `allowed` take no part. It ends where a key does.
  JAX_TOPK_DEVICE Pool(const Row<Bits>& row, Team team, WordRange allowed)
      : row_(row), team_(team), allowed_(allowed), cutoff_(allowed.last) {}

  // Lists a few more than `row.winners` words if they fit, and brackets what the pool then holds:
  // at least `needed` words, or all that there are.
  JAX_TOPK_DEVICE Bracket fill(uint32_t needed, const CutPlan& plan, Tally& tally) {
    const bool is_short = row_.length() <= lesser(plan.capacity, kUnsampledPerThread * blockDim.x);
    if (is_short || row_.winners <= plan.capacity * team_.blocks / 4 * 3) {
      const Census listed = list_best(is_short, plan, tally);
      if (listed.weight < kOverflow && (listed.weight >= needed || holds_all()))
        return bracket(listed);
    } else {
      __syncthreads();
    }
    widen();
    return bracket(tally.census(count_own()));
  }

  JAX_TOPK_DEVICE void widen() { is_listed_ = false, cutoff_ = allowed_.last; }

  JAX_TOPK_DEVICE bool holds_all() const { return cutoff_ == allowed_.last; }
  // The pool has every allowed word up to this one.
  JAX_TOPK_DEVICE Word cutoff() const { return cutoff_; }

  // Shows this block's share. Some of it may not be allowed.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
    if (is_listed_) return SharedList{words(), listed_}.for_each(visit);
    row_.for_each(visit, team_.block, team_.blocks);
  }

 private:
  static constexpr uint32_t kUnsampledPerThread = 8;
  static constexpr Mass kOverflow = Mass{1} << 32;  // More than any count.

  JAX_TOPK_DEVICE static Word* words() {
    return reinterpret_cast<Word*>(shared_memory() + kCutScratchBytes);
  }

  JAX_TOPK_DEVICE Census list_best(bool takes_all, const CutPlan& plan, Tally& tally) {
    TileReader<Bits> reader(row_, team_.block,
                            team_.blocks);  // Its first loads overlap the sampling.
    const GrowingList list{words(), &BlockScratch::cleared().count, plan.capacity};
    if (takes_all) {
      __syncthreads();
    } else {
      cutoff_ = lesser(cutoff_, estimate_cutoff(row_, plan.sample_depth, 1));
    }
    collect(row_, reader, team_, cutoff_, list);
    __syncthreads();
    const bool fits = *list.count <= list.capacity;
    is_listed_ = true, listed_ = fits ? *list.count : 0;
    Census own{{}, fits ? 0 : kOverflow};
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < listed_; i += blockDim.x) {
      count(words()[i] = word_of_collected(row_, words()[i]), own);
    }
    return tally.census(own);
  }

  JAX_TOPK_DEVICE void count(Word word, Census& census) const {
    if (!allowed_.holds(word)) return;
    census.keys.include(high_half(word));
    ++census.weight;
  }

  JAX_TOPK_DEVICE Census count_own() const {
    Census own;
    row_.for_each([&](Word word) { count(word, own); }, team_.block, team_.blocks);
    return own;
  }

  JAX_TOPK_DEVICE Bracket bracket(const Census& census) const {
    Bracket all = bracket_of(census.keys, static_cast<uint32_t>(census.weight));
    all.worst = lesser(all.worst, cutoff_);
    return all;
  }

  const Row<Bits>& row_;
  Team team_;
  WordRange allowed_;
  Word cutoff_;
  bool is_listed_ = false;
  uint32_t listed_ = 0;
};

}  // namespace jax_topk
