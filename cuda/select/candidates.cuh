// The words among which a row's cut is sought: the best few, listed in the team's shared memory
// during one read, or else all, read again each time.
#pragma once

#include "collectives/cluster_reduce.cuh"
#include "select/collect.cuh"
#include "select/cutoff.cuh"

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
    return bracket(tally.census(Tally::kRowKeys, count_own()));
  }

  // If the list is short, every block takes a copy, and spares itself the cluster's barriers. The
  // pool must not be widened after this.
  JAX_TOPK_DEVICE void gather_if_short(const CutPlan& plan, Tally& tally) {
    if (team_.blocks == 1 || !is_listed_) return;
    const uint32_t* count = &BlockScratch::get().count;
    const uint32_t of_lane =
        lane_id() < team_.blocks ? read_from_block(count, team_.after(lane_id())) : 0;
    const uint32_t total = warp_sum(of_lane);
    if (total > lesser(plan.capacity, kGatheredPerThread * blockDim.x)) return;
    fetch_from_team(words(), team_, of_lane);
    __syncthreads();
    gathered_ = total;
    tally.go_alone();
  }

  JAX_TOPK_DEVICE bool is_listed() const { return is_listed_; }
  JAX_TOPK_DEVICE void widen() { is_listed_ = false, cutoff_ = allowed_.last; }

  JAX_TOPK_DEVICE bool holds_all() const { return cutoff_ == allowed_.last; }
  // The pool has every allowed word up to this one.
  JAX_TOPK_DEVICE Word cutoff() const { return cutoff_; }

  // Shows the words that this block tallies. Some may not be allowed.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
    show(greater(listed_, gathered_), visit);
  }

  // The same, but no word is shown to two blocks.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each_own(Visit visit) const {
    show(listed_, visit);
  }

 private:
  static constexpr uint32_t kUnsampledPerThread = 8, kGatheredPerThread = 4;
  static constexpr Mass kOverflow = Mass{1} << 32;  // More than any count.

  JAX_TOPK_DEVICE static Word* words() {
    return reinterpret_cast<Word*>(shared_memory() + kCutScratchBytes);
  }

  template <typename Visit>
  JAX_TOPK_DEVICE void show(uint32_t count, Visit visit) const {
    if (is_listed_) return SharedList{words(), count}.for_each(visit);
    row_.for_each(visit, team_.block, team_.blocks);
  }

  JAX_TOPK_DEVICE Census list_best(bool takes_all, const CutPlan& plan, Tally& tally) {
    // Its first loads overlap the sampling.
    TileReader<Bits> reader(row_, team_.block, team_.blocks);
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
    return tally.census(Tally::kListedKeys, own);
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
  uint32_t listed_ = 0, gathered_ = 0;
};

}  // namespace jax_topk
