// A draw among a row's best few: they are sorted as top_k's are, and then each has a thread.
#pragma once

#include "ops/logits/draw.cuh"
#include "select/winners.cuh"

namespace jax_topk {

struct LogitsPlan : CandidatesPlan {
  SortLayout ranking;  // It takes the memory that LogitsStorage and the candidates otherwise have.
  uint32_t max_ranked;
};

struct RankedStorage {
  Mass of_warps[32];
  WarpResults best;
};
static_assert(sizeof(RankedStorage) <= kMinSortBins * sizeof(uint32_t),
              "it reuses the sort's bins");

// `ranked` holds `row.winners` items.
template <typename Bits, typename Noise>
JAX_TOPK_DEVICE void draw_ranked(const LogitsProblem& problem, const Request& request,
                                 const Row<Bits>& row, const Noise& gumbel, const KeyIndex* ranked,
                                 RankedStorage& storage) {
  const ItemRange drawable = drawable_items<Bits>(problem.input.codec);
  uint32_t most = row.winners;
  const Survivors<Bits> kept = survivors_from<Bits>(
      problem, request, drawable.holds(ranked[0]) ? ranked[0] : kWorstItem, most);
  const KeyIndex item = threadIdx.x < most ? ranked[threadIdx.x] : kWorstItem;
  KeyIndex own = kNoDraw;
  Mass mass = 0;
  if (kept.range.holds(item)) {
    const uint32_t token = row.position(item) + row.index_of_origin;
    mass = kept.by_mass.weight(item);
    if (kept.meets_min_p(item))
      own = drawn(kept.divided(item) + gumbel.noise(gumbel.tail(token)), token);
  }
  if (most > 1 && request.top_p < 1) {
    const auto masses = block_prefix_sum(mass, storage.of_warps);
    if (masses.before >= nucleus(request.top_p, masses.total)) own = kNoDraw;
  }
  finish_with_best({0, 1}, own, storage.best, [&](KeyIndex best) {
    if (lane_id() == 0) problem.tokens[row.number] = index_of(best);
  });
}

// False, after a barrier, if the sample misled or a NaN is among the candidates.
template <typename Noise, typename Bits>
JAX_TOPK_DEVICE bool draw_from_ranking(const LogitsProblem& problem, const LogitsPlan& plan,
                                       const Request& request, const Row<Bits>& row,
                                       Cluster cluster) {
  TileReader<Bits> reader(row, cluster.block, cluster.blocks);
  const Noise gumbel(problem, row.number);
  SelectStorage& storage = shared<SelectStorage>().reset();
  const BucketSort sorter(plan.ranking, storage);
  const GrowingList list{sorter.items(), &storage.listed, plan.ranking.capacity};
  const KeyIndex cutoff = estimate_cutoff(row, reader, plan.sampling, storage);
  collect(row, reader, cluster, cutoff, list);
  const Collected found = count_candidates(list, cluster, row.winners);
  if (!found.is_usable) return cluster.sync(), false;
  hand_over(list.items, cluster, found.of_lane, cluster.blocks);
  const KeyRange all = make_items(sorter, found.count, cutoff, [&](KeyIndex stored) {
                         return item_of_collected(row, stored);
                       }).items;
  if (all.best < drawable_items<Bits>(problem.input.codec).first) return __syncthreads(), false;
  if (!cluster.is_leader()) return true;

  sorter.run(BestFirst{Binning(all.best, all.worst, sorter.bins())}, found.count, {0, row.winners},
             [&](uint32_t place, KeyIndex item) { list.items[place] = item; });
  __syncthreads();
  draw_ranked(problem, request, row, gumbel, list.items,
              shared<RankedStorage>(plan.ranking.bins.offset));
  return true;
}

}  // namespace jax_topk
