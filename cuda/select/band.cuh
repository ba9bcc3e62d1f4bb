// A shortcut to a threshold that lies deep in a row. A sample gives a band of items around it, and
// one read weighs what is ahead of the band and lists what is in it.
#pragma once

#include "select/band_sample.cuh"
#include "select/collect.cuh"
#include "select/radix_select.cuh"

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

  // Narrows `range`, which starts where a vector does, around the item that reaches `target`,
  // unless the sample misleads. True if the blocks' `list()`s then hold all of the range.
  JAX_TOPK_DEVICE bool narrow(Range& range, Sum target) const {
    Range band = estimate(range, target);
    if (band.best > range.best) band.best = end_of_vector(row_, band.best - 1) + 1;
    if (band.best - range.best > band.worst - range.best) band.best = range.best;
    if (band.best == range.best && band.worst == range.worst) return false;
    band.worst = end_of_vector(row_, band.worst);

    Summary ahead, inside;
    read(range.best, band, ahead.weight, inside.weight);
    band.before = range.before + summarize(cluster_, ahead, storage_.ahead).weight;
    inside.keys.max = storage_.listed;
    inside = summarize(cluster_, inside, storage_.inside);
    if (target <= band.before || target > band.before + inside.weight) return false;
    // The weight may count a few items past the range, which only makes radix select go on.
    range = {band.best, min(band.worst, range.worst), band.before, static_cast<Sum>(inside.weight)};
    return inside.keys.max <= plan_.capacity;
  }

  JAX_TOPK_DEVICE SharedList list() const { return {plan_.items.data(), storage_.listed}; }

 private:
  static constexpr uint32_t kLength = Vector<Bits>::kLength;

  // Weighs the items from `first` up to the band, and weighs and lists those in it.
  JAX_TOPK_DEVICE void read(KeyIndex first, const Range& band, uint64_t& ahead,
                            uint64_t& inside) const {
    const GrowingList list{plan_.items.data(), &storage_.listed, plan_.capacity};
    const auto pack = [&](uint32_t bits, uint32_t position) { return row_.item(bits, position); };
    const VectorTest<Bits> precedes_range(row_, first - 1), precedes_band(row_, band.best - 1),
        reaches_band(row_, band.worst);
    for_each_tile_sparingly(row_, cluster_.block, cluster_.blocks, [&](const Tile<Bits>& tile) {
      const uint32_t better = band.best ? tile.passing(row_, precedes_band) : 0;
      const uint32_t within = tile.passing(row_, reaches_band) & ~better;
      const uint32_t between = first ? better & ~tile.passing(row_, precedes_range) : better;
      if constexpr (std::is_same_v<Weight, ByCount>) {
        ahead += __popc(between), inside += __popc(within);
      } else {
#pragma unroll
        for (uint32_t entry = 0; entry < kTileDepth * kLength; ++entry) {
          const Sum weight = by_.weight_of_bits(tile.entries[entry / kLength][entry % kLength]);
          if (between >> entry & 1) ahead += weight;
          if (within >> entry & 1) inside += weight;
        }
      }
      tile.append(within, list, pack);
    });
    if (!cluster_.is_leader()) return;
    row_.for_each_edge([&](uint32_t bits, uint32_t position) {
      const KeyIndex item = pack(bits, position);
      if (item < first || item > band.worst) return;
      if (item < band.best) return void(ahead += by_.weight(item));
      inside += by_.weight(item);
      KeyIndex* room;
      if (list.reserve(1, room)) *room = item;
    });
  }

  // Its weights are not set. A barrier follows the last read of the sample.
  JAX_TOPK_DEVICE Range estimate(const Range& range, Sum target) const {
    const SharedList sample = draw_band_sample(row_, cluster_, plan_);
    Summary seen;
    sample.for_each([&](KeyIndex item) {
      if (item < range.best || item > range.worst) return;
      seen.keys.include(key_of(item)), seen.weight += by_.weight(item);
    });
    seen = summarize(cluster_, seen, storage_.of_sample);
    const float total = seen.weight;
    const float share = min(1.f, rough_quotient(target - range.before, range.inside));
    // At the least, the sample is worth this many items of equal weight.
    const float worth = rough_quotient(total, by_.weight(range.best) + 1.f * (sizeof(Sum) > 4));
    const float margin = rough_quotient(
        sample_margin(worth * share * (1 - share), kDeviations, kBandRunVectors * kLength), worth);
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
      // Never one rank alone, which an item that was sampled twice could straddle.
      const Sum most = least + 1 + static_cast<Sum>(tolerance * total);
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
