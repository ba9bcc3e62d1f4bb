// Radix select: narrows a range of items down to the one at which their running weight, best first,
// reaches a target. Its scope is a Block or a Cluster, and its weight a count or a probability
// mass.
#pragma once

#include <type_traits>

#include "arch/vector.cuh"
#include "collectives/cluster_reduce.cuh"
#include "select/binning.cuh"

namespace jax_topk {

constexpr int kRadixBins = 256;  // Eight for each lane of the warp that searches them.

// A range whose items weigh `inside`, with better ones that weigh `before` ahead of it.
template <typename Sum>
struct WeightedRange {
  KeyIndex best, worst;
  Sum before, inside;

  JAX_TOPK_DEVICE Sum through() const { return before + inside; }
};
using KeyRange = WeightedRange<uint32_t>;  // Each item weighs 1.

JAX_TOPK_DEVICE KeyRange range_of(MinMax keys, uint32_t count) {
  return {make_item(keys.min, 0), make_item(keys.max, ~0u), 0, count};
}

// What a weight must offer. `at_least(item)` is a lower bound for that item and all better ones.
struct ByCount {
  using Sum = uint32_t;
  JAX_TOPK_DEVICE Sum weight(KeyIndex) const { return 1; }
  JAX_TOPK_DEVICE Sum at_least(KeyIndex) const { return 1; }
};

// `MaxSum` is the widest sum that it is to be used with.
template <typename Scope, typename MaxSum = uint32_t>
class RadixSelect {
  static constexpr bool kIsCluster = std::is_same_v<Scope, Cluster>;
  static constexpr int kSpareBin = kRadixBins * sizeof(MaxSum) / sizeof(uint32_t);

 public:
  union alignas(16) Histogram {
    uint32_t counts[kSpareBin + 1];
    MaxSum masses[kRadixBins];

    template <typename Sum>
    JAX_TOPK_DEVICE Sum* bins() {
      if constexpr (sizeof(Sum) == sizeof(uint32_t))
        return counts;
      else
        return masses;
    }
  };

  // The histograms must start as zeros. The first has the totals. In a cluster, rounds count into
  // the other two in turn, since other blocks may still be reading the last round's.
  struct Storage {
    Histogram histograms[kIsCluster ? 3 : 1];
    WeightedRange<MaxSum> found;
  };

  // One that carries on from another, in the same storage, takes over its `turn`.
  JAX_TOPK_DEVICE explicit RadixSelect(Storage& storage, uint32_t turn = 1)
      : storage_(storage), turn_(turn) {}
  JAX_TOPK_DEVICE uint32_t& turn() { return turn_; }

  // `range` must hold the item that reaches `target`. Narrows it until dropping its worst item
  // would leave less than `limit`: `target` for the exact threshold, or more to stop sooner. A
  // round takes at least five bits off the range, so it ends.
  template <typename Source, typename Weight, typename Sum = typename Weight::Sum>
  JAX_TOPK_DEVICE WeightedRange<Sum> narrow(Scope scope, const Source& source, const Weight& by,
                                            WeightedRange<Sum> range, Sum target, Sum limit) {
    constexpr bool kCounts = std::is_same_v<Weight, ByCount>;
#pragma unroll 1
    while (range.through() >= limit + by.at_least(range.worst) &&
           (kCounts || range.best != range.worst)) {
      const Binning binning(range.best, range.worst, kRadixBins);
      Sum* bins = storage_.histograms[0].template bins<Sum>();
      if constexpr (kIsCluster) {
        if (scope.blocks > 1) bins = storage_.histograms[turn_].template bins<Sum>();
      }
      source.for_each([&](KeyIndex item) {
        const uint32_t bin = binning.bin(item);
        if constexpr (kCounts) {  // A spare bin costs less than a branch.
          atomicAdd(bins + (binning.covers(item) ? bin : kSpareBin), 1u);
        } else if (binning.covers(item)) {
          shared_atomic_add(bins + bin, by.weight(item));
        }
      });
      scope.sync();
      if constexpr (kIsCluster) {
        if (scope.blocks > 1) sum_into_totals(scope, bins);
      }
      range = find_bin(binning, range.before, target);
    }
    return range;
  }

  // After a barrier, finds the bin of the totals that reaches `target`, and empties them.
  template <typename Sum>
  JAX_TOPK_DEVICE WeightedRange<Sum> find_bin(const Binning& binning, Sum before,
                                              Sum target) const {
    if (warp_id() == 0) search(binning, before, target);
    __syncthreads();
    const WeightedRange<MaxSum> found = storage_.found;
    return {found.best, found.worst, static_cast<Sum>(found.before),
            static_cast<Sum>(found.inside)};
  }

 private:
  template <typename Sum>
  JAX_TOPK_DEVICE void sum_into_totals(Cluster cluster, const Sum* bins) {
    turn_ = 3 - turn_;  // 1, 2, 1, … The barrier just passed ended all reads of this one.
    clear(&storage_.histograms[turn_]);
    sum_histograms<kRadixBins>(cluster, bins, kRadixBins, [&](uint32_t bin, Sum weight, uint32_t) {
      shared_atomic_add(storage_.histograms[0].template bins<Sum>() + bin, weight);
    });
  }

  template <typename Sum>
  JAX_TOPK_DEVICE void search(const Binning& binning, Sum before, Sum target) const {
    using Bins = Pack<Sum, kRadixBins / 32>;
    Bins& place = reinterpret_cast<Bins*>(storage_.histograms)[lane_id()];
    const Bins own = place;
    place = Bins{};
    Sum sum = 0;
#pragma unroll
    for (const Sum weight : own.elements) sum += weight;
    Sum through = before + warp_inclusive_sum(sum) - sum;
    if (through >= target || target > through + sum) return;
    WeightedRange<MaxSum> found;
    uint32_t bin = 0;
#pragma unroll
    for (int i = 0; i < kRadixBins / 32; ++i) {
      if (through < target) bin = i, found.before = through, found.inside = own.elements[i];
      through += own.elements[i];
    }
    binning.ends(kRadixBins / 32 * lane_id() + bin, found.best, found.worst);
    storage_.found = found;
  }

  Storage& storage_;
  uint32_t turn_;
};

}  // namespace jax_topk
