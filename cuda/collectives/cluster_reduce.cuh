// Sums over all threads of a team. They are sums of integers, so no order of adding can change
// them.
#pragma once

#include <cstddef>
#include <type_traits>

#include "collectives/cluster.cuh"
#include "ops/logits/logits.h"
#include "select/radix_select.cuh"

namespace jax_topk {

// Probability, in fixed point.
using Mass = uint64_t;

JAX_TOPK_DEVICE void add_to(uint32_t* sum, uint32_t count) { atomicAdd(sum, count); }

// By halves: in shared memory, a 64-bit atomic is a loop.
JAX_TOPK_DEVICE void add_to(Mass* sum, Mass mass) {
  auto* halves = reinterpret_cast<uint32_t*>(sum);
  const uint32_t carry = atomicAdd(halves, low_half(mass)) > ~low_half(mass);
  if (high_half(mass) + carry) atomicAdd(halves + 1, high_half(mass) + carry);
}

// What is known of some words after one look at each.
struct Census {
  Extent keys;
  Mass weight = 0;
};

class Tally {
 public:
  // A barrier must follow.
  JAX_TOPK_DEVICE explicit Tally(Team team) : team_(team) {
    clear_words(reinterpret_cast<uint32_t*>(&scratch()), offsetof(Scratch, totals) / 4);
  }

  JAX_TOPK_DEVICE static Word* word_of_each_warp() { return scratch().totals; }

  // From here on, each block has all the words to itself.
  JAX_TOPK_DEVICE void go_alone() { team_ = {0, 1}; }

  // Each is taken at most once, into a slot of its own, since other blocks may be reading the last.
  enum Subject { kListedKeys, kRowKeys, kPoolMass, kRowMass, kSubjects };

  JAX_TOPK_DEVICE Census census(Subject subject, Census own) {
    Slot& slot = scratch().censuses[subject];
    own = {{warp_min(own.keys.least), warp_max(own.keys.most)}, warp_wide_sum(own.weight)};
    if (lane_id() == 0) {
      atomicMax(&slot.least_inverted, ~own.keys.least);
      atomicMax(&slot.most, own.keys.most);
      add_to(&slot.weight, own.weight);
    }
    team_.publish();
    Slot read{};
    if (lane_id() < team_.blocks) {
      read = {team_.read(&slot.least_inverted, lane_id()), team_.read(&slot.most, lane_id()),
              team_.read(&slot.weight, lane_id())};
    }
    return {{~warp_max(read.least_inverted), warp_max(read.most)}, warp_wide_sum(read.weight)};
  }

  // The radix descent, by count or by mass. Returns a word such that those of `source` up to it are
  // the fewest whose weights reach `target`. `bracket` must hold the last of them.
  template <typename Source, typename Scale, typename Sum>
  JAX_TOPK_DEVICE Word cut(const Source& source, const Scale& scale, BracketOf<Sum> bracket,
                           Sum target) {
#pragma unroll 1
    while (bracket.best != bracket.worst &&
           bracket.through() >= target + scale.at_least(bracket.worst)) {
      const Binning binning(bracket.best, bracket.worst, kDescentBins);
      Sum* bins = reinterpret_cast<Sum*>(scratch().bins[rounds_++ % 2]);
      source.for_each([&](Word word) {
        if (binning.covers(word)) add_to(bins + binning.bin(word), scale.weight(word));
      });
      bracket = find_bin(bins, binning, bracket.before, target);
    }
    return bracket.worst;
  }

 private:
  struct Slot {
    uint32_t least_inverted, most;
    Mass weight;
  };

  // Rounds take turns with the bins, since other blocks may still be reading the last round's.
  struct Scratch {
    Mass bins[2][kDescentBins];
    Slot censuses[kSubjects];
    Mass totals[kDescentBins];
    BracketOf<Mass> found_by_mass;
  };
  static_assert(kBlockScratchBytes + sizeof(Scratch) <= kCutScratchBytes);

  JAX_TOPK_DEVICE static Scratch& scratch() {
    return *reinterpret_cast<Scratch*>(shared_memory() + kBlockScratchBytes);
  }

  template <typename Sum>
  JAX_TOPK_DEVICE const Sum* sum_over_team(const Sum* bins) const {
    if (team_.blocks == 1) return bins;
    Sum* totals = reinterpret_cast<Sum*>(scratch().totals);
#pragma unroll 1
    for (uint32_t bin = threadIdx.x; bin < kDescentBins; bin += blockDim.x) {
      Sum total = 0;
#pragma unroll 1
      for (uint32_t first = 0; first < team_.blocks; first += 8) {
        Sum parts[8] = {};
#pragma unroll
        for (uint32_t i = 0; i < 8; ++i) {
          if (first + i < team_.blocks) parts[i] = read_from_block(bins + bin, first + i);
        }
#pragma unroll
        for (const Sum part : parts) total += part;
      }
      totals[bin] = total;
    }
    __syncthreads();
    return totals;
  }

  template <typename Sum>
  JAX_TOPK_DEVICE BracketOf<Sum> find_bin(const Sum* bins, const Binning& binning, Sum before,
                                          Sum target) const {
    BracketOf<Sum>* found;
    if constexpr (std::is_same_v<Sum, Mass>) {
      found = &scratch().found_by_mass;
    } else {
      found = &BlockScratch::get().found;
    }
    team_.publish();
    clear_words(reinterpret_cast<uint32_t*>(scratch().bins[rounds_ % 2]), 2 * kDescentBins);
    const Sum* totals = sum_over_team(bins);
    if (warp_id() == 0) {
      Sum own[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) own[i] = totals[8 * lane_id() + i];
      search_bins(own, binning, before, target, *found);
    }
    __syncthreads();
    return *found;
  }

  Team team_;
  uint32_t rounds_ = 0;
};

}  // namespace jax_topk
