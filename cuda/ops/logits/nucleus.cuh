// The end of a nucleus in one read, where the row's best entry and its rough mass are known. What
// top-p drops is many light entries, which a sample weighs well. So a band around the end is known
// beforehand, and the read lists it while it finds the exact masses.
#pragma once

#include "ops/logits/survivors.cuh"

namespace jax_topk {

// It starts as zeros and serves once, as do `candidates`' bands and histograms.
struct NucleusStorage {
  SummaryStorage of_sample, rank, total, ahead, inside, kept;
  uint32_t listed;
};

template <typename Bits>
class Nucleus {
 public:
  JAX_TOPK_DEVICE Nucleus(const Row<Bits>& row, Cluster cluster, const ByMass<Bits>& by_mass,
                          const CandidatesPlan& plan, NucleusStorage& storage)
      : row_(row),
        cluster_(cluster),
        by_mass_(by_mass),
        plan_(plan),
        storage_(storage),
        select_(shared<LogitsStorage>().candidates.select) {}

  // Sets `last` to its end, and returns its mass.
  JAX_TOPK_DEVICE Mass find(float top_p, float rough_total, KeyIndex& last) {
    const ItemRange all = drawable_items<Bits>(row_.problem.codec);
    const ItemRange band = estimate(all, (1 - top_p) * rough_total);
    Summary total, ahead, inside;
    read(band, total.weight, ahead.weight);
    total = summarize(cluster_, total, storage_.total);
    ahead = summarize(cluster_, ahead, storage_.ahead);
    const SharedList list{plan_.items.data(), min(storage_.listed, plan_.capacity)};
    list.for_each([&](KeyIndex item) { inside.weight += by_mass_.weight(item); });
    inside.keys.max = storage_.listed;
    inside = summarize(cluster_, inside, storage_.inside);

    const Mass target = nucleus(top_p, total.weight);
    const WeightedRange<Mass> listed{band.first, band.last, ahead.weight, inside.weight};
    if (inside.keys.max <= plan_.capacity && listed.before < target && target <= listed.through()) {
      const auto found = select_.narrow(cluster_, list, by_mass_, listed, target, target);
      return last = found.worst, found.through();
    }
    const WeightedRange<Mass> rest =
        target <= ahead.weight
            ? WeightedRange<Mass>{all.first, band.first - 1, 0, ahead.weight}
            : WeightedRange<Mass>{band.first, all.last, ahead.weight, total.weight - ahead.weight};
    const RowThreshold found =
        threshold_in_row<Bits, Mass>(row_.problem, plan_, by_mass_, rest, target, select_.turn());
    last = found.last;
    Summary kept;
    row_.for_each([&](KeyIndex item) { kept.weight += item <= last ? by_mass_.weight(item) : 0; },
                  cluster_.block, cluster_.blocks);
    return summarize(cluster_, kept, storage_.kept).weight;
  }

 private:
  static constexpr uint32_t kLength = Vector<Bits>::kLength;
  static constexpr Mass kEndTolerance = 512;  // Of the mass behind it: a small part of the margin.

  // `dropped` is about the mass behind the nucleus, as a multiple of the best entry's.
  JAX_TOPK_DEVICE ItemRange estimate(ItemRange all, float dropped) {
    const SharedList sample = draw_band_sample(row_, cluster_, plan_);
    const uint32_t count = sample.count * cluster_.blocks;
    const float share = rough_quotient(count, row_.length());
    Summary seen, rank;
    sample.for_each([&](KeyIndex item) {
      seen.keys.include(key_of(item)), seen.weight += by_mass_.weight(item);
    });
    seen = summarize(cluster_, seen, storage_.of_sample);
    const KeyRange ranks = range_of(seen.keys, count);

    const Mass behind = by_mass_.of_bests(dropped * share);
    if (behind < seen.weight) {
      const Mass kept = seen.weight - behind;
      const WeightedRange<Mass> masses{ranks.best, ranks.worst, 0, seen.weight};
      const KeyIndex end =
          select_
              .narrow(cluster_, sample, by_mass_, masses, kept, kept + 1 + behind / kEndTolerance)
              .worst;
      sample.for_each([&](KeyIndex item) { rank.weight += item <= end; });
      rank = summarize(cluster_, rank, storage_.rank);
    }

    const uint32_t margin =
        min(sample_margin(0.25f * count, kDeviations, kBandRunVectors * kLength),
            share * (plan_.capacity * cluster_.blocks / 16 * kNucleusEighths)) +
        1;
    const uint32_t tolerance = margin / 4 + 1, middle = rank.weight;
    ItemRange band = all;
#pragma unroll 1
    for (const bool is_last : {false, true}) {
      const uint32_t least = is_last ? middle + margin : middle - margin - tolerance;
      if (least < 1 || least > count) continue;
      const KeyIndex found = end_of_vector(
          row_, select_.narrow(cluster_, sample, ByCount{}, ranks, least, least + tolerance).worst);
      if (is_last) band.last = clamp(found, band.first - 1, all.last);
      if (!is_last && found < all.last) band.first = max(found + 1, all.first);
    }
    __syncthreads();  // The band takes the sample's place.
    return band;
  }

  JAX_TOPK_DEVICE void read(ItemRange band, Mass& total, Mass& ahead) const {
    const GrowingList list{plan_.items.data(), &storage_.listed, plan_.capacity};
    const auto pack = [&](uint32_t bits, uint32_t position) { return row_.item(bits, position); };
    const VectorTest<Bits> precedes(row_, band.first - 1), reaches(row_, band.last);
    for_each_tile_sparingly(row_, cluster_.block, cluster_.blocks, [&](const Tile<Bits>& tile) {
      const uint32_t better = tile.passing(row_, precedes);
#pragma unroll
      for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
        if (!row_.has_vector(tile.vector(depth))) continue;
#pragma unroll
        for (uint32_t place = 0; place < kLength; ++place) {
          const Mass weight = by_mass_.weight_of_bits(tile.entries[depth][place]);
          total += weight;
          if (better >> (depth * kLength + place) & 1) ahead += weight;
        }
      }
      tile.append(tile.passing(row_, reaches) & ~better, list, pack);
    });
    if (!cluster_.is_leader()) return;
    row_.for_each_edge([&](uint32_t bits, uint32_t position) {
      const KeyIndex item = pack(bits, position);
      total += by_mass_.weight(item);
      if (item < band.first) ahead += by_mass_.weight(item);
      KeyIndex* room;
      if (band.holds(item) && list.reserve(1, room)) *room = item;
    });
  }

  const Row<Bits>& row_;
  Cluster cluster_;
  const ByMass<Bits>& by_mass_;
  const CandidatesPlan& plan_;
  NucleusStorage& storage_;
  RadixSelect<Cluster, Mass> select_;
};

}  // namespace jax_topk
