// Top-k of long rows in one launch: a block, or a cluster of blocks, for each row. The blocks of a
// cluster draw the same sample, so they agree on a cutoff unasked.
#include "ops/top_k/top_k.h"
#include "select/collect.cuh"
#include "select/cutoff.cuh"
#include "select/winners.cuh"

namespace jax_topk {
namespace {

constexpr int kSampleAttempts = 3;

JAX_TOPK_DEVICE GrowingList candidate_list(const BlockPlan& plan) {
  return {candidate_words(plan.shared), &BlockScratch::get().count, plan.shared.capacity};
}

// What a read of the row left in the blocks' shared memory.
struct Candidates {
  uint32_t of_lane;  // How many the block with this lane's number holds.
  uint32_t count;
  bool is_usable;  // There are enough of them, and they all fit the leader.
};

JAX_TOPK_DEVICE Candidates count_candidates(GrowingList list, Team team, uint32_t winners) {
  team.publish();
  uint32_t of_lane = 0, count = *list.count;
  if (team.blocks > 1) {
    if (lane_id() < team.blocks) of_lane = read_from_block(list.count, lane_id());
    count = warp_sum(of_lane);
  }
  return {of_lane, count, count >= winners && count <= list.capacity};
}

// Brings all candidates to the leader, and tells whether this is it.
JAX_TOPK_DEVICE bool hand_over(Word* words, Team team, const Candidates& found) {
  if (team.blocks == 1) return true;
  if (team.is_leader()) fetch_from_team(words, team, found.of_lane);
  team.publish();
  return team.is_leader();
}

// Reads the row with a corrected sample. It goes word by word, and each step of the recovery is a
// function of its own, since a function short of registers takes them from the usual path.
template <typename Bits>
JAX_TOPK_COLD void collect_again(const TopKProblem& problem, const BlockPlan& plan,
                                 float rank_scale) {
  const Team team = Team::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, team.row());
  const GrowingList list = candidate_list(plan);
  if (threadIdx.x == 0) *list.count = 0;
  const Word cutoff = estimate_cutoff(row, plan.sample_depth, rank_scale);
  const auto keep = [&](Word word) {
    Word* room;
    if (word <= cutoff && list.reserve(1, room)) *room = word;
  };
  row.for_each(keep, team.block, team.blocks);
}

template <typename Bits>
JAX_TOPK_COLD void write_collected(const TopKProblem& problem, const BlockPlan& plan,
                                   uint32_t count) {
  const Row<Bits> row(problem, Team::of_block(plan.cluster_blocks).row());
  write_winners(row, BucketSort(plan.shared), count, kWorstWord, [](Word word) { return word; });
}

// The sample misled. Corrects it by how many entries it kept, or else does without.
template <typename Bits>
JAX_TOPK_DEVICE void recover(const TopKProblem& problem, const BlockPlan& plan, Candidates found,
                             uint32_t winners) {
  const Team team = Team::of_block(plan.cluster_blocks);
  const GrowingList list = candidate_list(plan);
  float rank_scale = 1;
#pragma unroll 1
  for (int attempt = 1; attempt < kSampleAttempts && !found.is_usable; ++attempt) {
    rank_scale *= lesser(4.0f, rough_quotient(0.5f * (winners + list.capacity), found.count + 1));
    team.publish();  // All have read the counts.
    collect_again<Bits>(problem, plan, rank_scale);
    found = count_candidates(list, team, winners);
  }
  if (!found.is_usable) {
    team.publish();
    if (team.is_leader()) select_without_sample<Bits>(problem, team.row(), plan.shared);
  } else if (hand_over(list.words, team, found)) {
    write_collected<Bits>(problem, plan, found.count);
  }
}

template <typename Bits>
__global__ void __launch_bounds__(1024) block_top_k(const __grid_constant__ TopKProblem problem,
                                                    const __grid_constant__ BlockPlan plan) {
  Team team = Team::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, team.row());
  const GrowingList list = candidate_list(plan);
  const bool fits = row.length() <= list.capacity;
  if (fits) {
    if (!team.is_leader()) return;
    team.blocks = 1;
  }
  if (team.is_leader()) row.pad(threadIdx.x, blockDim.x);
  if (row.winners == 0) return;
  TileReader<Bits> reader(row, team.block, team.blocks);  // Its first loads overlap the sampling.
  BlockScratch::cleared();
  const BucketSort sorter(plan.shared);
  if (fits) __syncthreads();

  const Word cutoff = fits ? kWorstWord : estimate_cutoff(row, plan.sample_depth, 1);
  collect(row, reader, team, cutoff, list);
  const Candidates found = count_candidates(list, team, row.winners);
  if (!found.is_usable) return recover<Bits>(problem, plan, found, row.winners);
  if (!hand_over(list.words, team, found)) return;
  write_winners(row, sorter, found.count, cutoff,
                [&](Word stored) { return word_of_collected(row, stored); });
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const BlockPlan& plan) {
  const LaunchShape shape{dim3(static_cast<unsigned>(problem.rows * plan.cluster_blocks)),
                          plan.threads, plan.shared.bytes(), plan.cluster_blocks};
  with_element_bits(problem.element_bytes, [&](auto bits) {
    stream.launch(block_top_k<decltype(bits)>, shape, problem, plan);
  });
}

}  // namespace jax_topk
