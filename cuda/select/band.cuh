// A shortcut to a threshold that lies deep in a row. A sample gives a band of items around it, and
// one read weighs what is ahead of the band and lists what is in it.
#pragma once

#include "select/candidates_plan.cuh"
#include "select/collect.cuh"
#include "select/radix_select.cuh"
#include "select/strata.h"

namespace jax_topk {

// It starts as zeros and serves once.
struct BandStorage {
  SummaryStorage of_sample, ahead, inside;
  uint32_t listed;
};

template <typename Bits, typename Weight, typename Select>
class Band {
  using Sum = typename Weight::Sum;
  using Range = WeightedRange<Sum>;

 public:
  JAX_TOPK_DEVICE Band(const Row<Bits>& row, Cluster cluster, const Weight& by, Select& select,
                       const CandidatesPlan& plan, BandStorage& storage)
      : row_(row), cluster_(cluster), by_(by), select_(select), plan_(plan), storage_(storage) {}

  // Narrows `range` around the item that reaches `target`, unless the sample misleads. True if the
  // blocks' `list()`s then hold all of the range.
  JAX_TOPK_DEVICE bool narrow(Range& range, Sum target) const {
    const Range band = estimate(range, target);
    if (band.best == range.best && band.worst == range.worst) return false;
    Summary ahead, inside;
    const auto visit = [&](uint32_t bits, uint32_t position) {
      const KeyIndex item = row_.item(bits, position);
      if (item < range.best || item > band.worst) return;
      const Sum weight = by_.weight(item);
      if (item < band.best) return void(ahead.weight += weight);
      inside.weight += weight;
      const uint32_t slot = atomicAdd(&storage_.listed, 1u);
      inside.keys.max = slot;  // The longest list's last.
      if (slot < plan_.capacity) plan_.items.data()[slot] = item;
    };
    for_each_entry(row_, cluster_, visit);
    const Sum before = range.before + summarize(cluster_, ahead, storage_.ahead).weight;
    inside = summarize(cluster_, inside, storage_.inside);
    if (target <= before || target > before + inside.weight) return false;
    range = {band.best, band.worst, before, static_cast<Sum>(inside.weight)};
    return inside.keys.max < plan_.capacity;
  }

  JAX_TOPK_DEVICE SharedList list() const { return {plan_.items.data(), storage_.listed}; }

 private:
  JAX_TOPK_DEVICE SharedList draw() const {
    constexpr uint32_t kLength = Vector<Bits>::kLength;
    const uint32_t own = min(min(plan_.capacity / kLength, 65536 / cluster_.blocks),
                             row_.vectors / kEntriesPerBandSample / cluster_.blocks);
    const Strata strata(row_.vectors, own * cluster_.blocks, ~row_.problem.sample_seed);
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < own; i += blockDim.x) {
      const uint32_t vector = row_.first_vector + strata.draw(i * cluster_.blocks + cluster_.block);
      const auto entries = Vector<Bits>::of(__ldg(row_.address_of(vector)));
#pragma unroll
      for (uint32_t place = 0; place < kLength; ++place) {
        plan_.items.data()[place * own + i] = row_.item(entries[place], vector * kLength + place);
      }
    }
    __syncthreads();
    return {plan_.items.data(), own * kLength};
  }

  // Its weights are not set. A barrier follows the last read of the sample.
  JAX_TOPK_DEVICE Range estimate(const Range& range, Sum target) const {
    const SharedList sample = draw();
    Summary seen;
    sample.for_each([&](KeyIndex item) {
      if (item < range.best || item > range.worst) return;
      seen.keys.include(key_of(item)), seen.weight += by_.weight(item);
    });
    seen = summarize(cluster_, seen, storage_.of_sample);
    const float total = seen.weight, share = rough_quotient(target - range.before, range.inside);
    // At the least, the sample is worth this many items of equal weight.
    const float worth = rough_quotient(total, by_.weight(range.best) + 1.f * (sizeof(Sum) > 4));
    const float margin =
        rough_quotient(sample_margin(worth * share * (1 - share), kDeviations, 8), worth);
    if (!(margin < kMaxBandMargin)) return range;

    const Range all{max(range.best, make_item(seen.keys.min, 0)),
                    min(range.worst, make_item(seen.keys.max, ~0u)), 0,
                    static_cast<Sum>(seen.weight)};
    const float tolerance = margin / 4;
    Range band = range;
#pragma unroll 1
    for (const bool is_worst : {false, true}) {
      const float from = is_worst ? share + margin : share - margin - tolerance;
      const Sum least = from > 0 ? static_cast<Sum>(from * total) : 0;
      if (least < 1 || least > all.inside) continue;
      const Sum most = least + static_cast<Sum>(tolerance * total);
      const KeyIndex last = select_.narrow(cluster_, sample, by_, all, least, most).worst;
      if (is_worst) band.worst = last;
      if (!is_worst && last < range.worst) band.best = last + 1;
    }
    return band;
  }

  const Row<Bits>& row_;
  Cluster cluster_;
  const Weight& by_;
  Select& select_;
  const CandidatesPlan& plan_;
  BandStorage& storage_;
};

}  // namespace jax_topk
