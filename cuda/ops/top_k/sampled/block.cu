// Top-k of long rows in one launch: a block, or a cluster of blocks, for each row. The blocks of a
// cluster draw the same sample, so they agree on a cutoff unasked.
#include "ops/top_k/plan.cuh"
#include "select/collect.cuh"
#include "select/cutoff.cuh"
#include "select/winners.cuh"

namespace jax_topk {
namespace {

JAX_TOPK_DEVICE GrowingList candidate_list(const BlockPlan& plan) {
  return {plan.sort.items.data(), &shared<SelectStorage>().listed, plan.sort.capacity};
}

// Reads the row with a corrected sample. It goes item by item, and each step of the recovery is a
// function of its own, since a function short of registers takes them from the usual path.
template <typename Bits>
JAX_TOPK_COLD void collect_again(const TopKProblem& problem, const BlockPlan& plan,
                                 float rank_scale) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, cluster.row());
  const GrowingList list = candidate_list(plan);
  if (threadIdx.x == 0) *list.count = 0;
  const KeyIndex cutoff =
      Sample<Bits>(row, plan.sampling.depth, shared<SelectStorage>()).usual_cutoff(rank_scale);
  const auto keep = [&](KeyIndex item) {
    KeyIndex* room;
    if (item <= cutoff && list.reserve(1, room)) *room = item;
  };
  row.for_each(keep, cluster.block, cluster.blocks);
}

template <typename Bits>
JAX_TOPK_COLD void write_collected(const TopKProblem& problem, const BlockPlan& plan,
                                   uint32_t count) {
  const Row<Bits> row(problem, Cluster::of_block(plan.cluster_blocks).row());
  write_winners(row, BucketSort(plan.sort, shared<SelectStorage>()), count, kWorstItem,
                [](KeyIndex item) { return item; });
}

// The sample misled. Corrects it by how many entries it kept, or else does without.
template <typename Bits>
JAX_TOPK_DEVICE void recover(const TopKProblem& problem, const BlockPlan& plan, Collected found,
                             uint32_t winners) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const GrowingList list = candidate_list(plan);
  float rank_scale = 1;
#pragma unroll 1
  for (int attempt = 1; attempt < kSampleAttempts && !found.is_usable; ++attempt) {
    rank_scale *=
        min(kMaxRankCorrection, rough_quotient(0.5f * (winners + list.capacity), found.count + 1));
    cluster.sync();  // All have read the counts.
    collect_again<Bits>(problem, plan, rank_scale);
    found = count_candidates(list, cluster, winners);
  }
  if (!found.is_usable) {
    cluster.sync();
    if (cluster.is_leader()) select_without_sample<Bits>(problem, cluster.row(), plan.sort);
  } else if (hand_over(list.items, cluster, found.of_lane, 1)) {
    write_collected<Bits>(problem, plan, found.count);
  }
}

template <typename Bits>
__global__ void __launch_bounds__(1024) block_top_k(const __grid_constant__ TopKProblem problem,
                                                    const __grid_constant__ BlockPlan plan) {
  Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, cluster.row());
  const GrowingList list = candidate_list(plan);
  const bool fits = row.length() <= list.capacity;
  if (fits) {
    if (!cluster.is_leader()) return;
    cluster.blocks = 1;
  }
  if (cluster.is_leader()) row.pad(threadIdx.x, blockDim.x);
  if (row.winners == 0) return;
  TileReader<Bits> reader(row, cluster.block, cluster.blocks);  // Its loads overlap sampling.
  SelectStorage& storage = shared<SelectStorage>().reset();
  const BucketSort sorter(plan.sort, storage);
  if (fits) __syncthreads();

  const KeyIndex cutoff = fits ? kWorstItem : estimate_cutoff(row, reader, plan.sampling, storage);
  collect(row, reader, cluster, cutoff, list);
  const Collected found = count_candidates(list, cluster, row.winners);
  if (!found.is_usable) return recover<Bits>(problem, plan, found, row.winners);
  const uint32_t sorters =
      problem.sorted ? min(1u << (31 - __clz(row.winners / kWinnersPerBlock | 1)), cluster.blocks)
                     : 1;
  if (!hand_over(list.items, cluster, found.of_lane, sorters)) return;
  write_winners(row, sorter, found.count, cutoff,
                [&](KeyIndex stored) { return item_of_collected(row, stored); },
                {cluster.block, sorters});
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const BlockPlan& plan) {
  with_element_bits(problem.element_bytes, [&](auto bits) {
    stream.launch(block_top_k<decltype(bits)>, plan.launch(problem.rows), problem, plan);
  });
}

}  // namespace jax_topk
