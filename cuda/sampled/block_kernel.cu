// Top-k of long rows in one launch: a block, or a cluster of blocks, for each row. The blocks of a
// cluster draw the same sample, so they agree on a cutoff unasked.
#include "pieces/team.cuh"
#include "sampled/filter.cuh"
#include "sampled/finish.cuh"
#include "sampled/sample.cuh"
#include "top_k.h"

namespace jax_topk {
namespace {

constexpr int kSampleAttempts = 3;

// Candidates are stored as bits and position: most entries never need their word.
template <typename Bits>
JAX_TOPK_DEVICE void collect(const Row<Bits>& row, TileReader<Bits>& reader, Team team, Word cutoff,
                             GrowingList list) {
  const auto pack = [](uint32_t bits, uint32_t position) { return make_word(bits, position); };
  const VectorTest<Bits> test(row, cutoff);
  reader.for_each(
      [&](const Tile<Bits>& tile) { tile.append(tile.passing(row, test), list, pack); });
  if (team.is_leader()) append_edges(row, cutoff, list, pack);
}

// What a read of the row left in the blocks' shared memory.
struct Candidates {
  Word cutoff;
  uint32_t of_lane;  // How many the block with this lane's number holds.
  uint32_t count;
  bool is_usable;  // There are enough of them, and they all fit the leader.
};

// `rank_scale` corrects the sample after an attempt that it misled.
template <typename Bits>
JAX_TOPK_DEVICE Candidates read_row(const Row<Bits>& row, const BlockPlan& plan, Team team,
                                    float rank_scale) {
  BlockScratch& scratch = BlockScratch::get();
  const uint32_t capacity = plan.shared.capacity;
  TileReader<Bits> reader(row, team.block, team.blocks);
  Word cutoff = kWorstWord;
  if (row.length() <= capacity) {
    reader.start();
    __syncthreads();
  } else {
    const Sample<Bits> sample(row, plan.sample_depth, scratch);
    reader.start();
    const float margin = sample_margin(sample.expected(), kDeviations, row.kVectorLength);
    cutoff = sample.cutoff(rank_scale * (sample.expected() + margin));
  }
  collect(row, reader, team, cutoff, {candidate_words(plan.shared), &scratch.count, capacity});
  team.publish();
  uint32_t of_lane = 0, count = scratch.count;
  if (team.blocks > 1) {
    if (lane_id() < team.blocks) of_lane = read_from_block(&scratch.count, lane_id());
    count = warp_sum(of_lane);
  }
  return {cutoff, of_lane, count, count >= row.winners && count <= capacity};
}

// An equal share of the leader's threads copies from each other block.
JAX_TOPK_DEVICE void fetch_from_team(Word* words, Team team, const Candidates& found) {
  const uint32_t share = blockDim.x >> (__ffs(team.blocks) - 1), block = threadIdx.x / share;
  const uint32_t count = __shfl_sync(kAllLanes, found.of_lane, block);
  Word* to = words + __shfl_sync(kAllLanes, warp_inclusive_sum(found.of_lane), block) - count;
  if (block == 0) return;
#pragma unroll 1
  for (uint32_t first = threadIdx.x - block * share; first < count; first += 4 * share) {
    Word fetched[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fetched[i] = read_from_block(words + lesser(first + i * share, count - 1), block);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i * share < count) to[first + i * share] = fetched[i];
    }
  }
}

template <typename Bits>
JAX_TOPK_DEVICE void finish_row(const Row<Bits>& row, const BucketSort& sorter, Team team,
                                const Candidates& found) {
  if (team.blocks > 1) {
    if (team.is_leader()) fetch_from_team(sorter.words(), team, found);
    team.publish();
    if (!team.is_leader()) return;
  }
  write_winners(row, sorter, found.count, found.cutoff,
                [&](Word stored) { return row.word(high_half(stored), low_half(stored)); });
}

// The sample misled: its cutoff kept `kept` entries. Corrects it, or else does without.
template <typename Bits>
JAX_TOPK_COLD void recover(const TopKProblem& problem, const BlockPlan& plan, uint32_t kept) {
  const Team team = Team::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, team.row());
  float rank_scale = 1;
  for (int attempt = 1; attempt < kSampleAttempts; ++attempt) {
    rank_scale *= lesser(4.0f, 0.5f * (row.winners + plan.shared.capacity) / (kept + 1));
    team.publish();  // All have read the counts.
    if (threadIdx.x == 0) BlockScratch::get().count = 0;
    const BucketSort sorter(plan.shared);
    const Candidates found = read_row(row, plan, team, rank_scale);
    if (found.is_usable) return finish_row(row, sorter, team, found);
    kept = found.count;
  }
  team.publish();
  if (team.is_leader()) select_without_sample<Bits>(problem, row.number, plan.shared);
}

template <typename Bits>
__global__ void __launch_bounds__(1024) block_top_k(const __grid_constant__ TopKProblem problem,
                                                    const __grid_constant__ BlockPlan plan) {
  Team team = Team::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, team.row());
  if (row.length() <= plan.shared.capacity) {
    if (!team.is_leader()) return;
    team.blocks = 1;
  }
  if (team.is_leader()) row.pad(threadIdx.x, blockDim.x);
  if (row.winners == 0) return;
  BlockScratch::cleared();
  const BucketSort sorter(plan.shared);

  const Candidates found = read_row(row, plan, team, 1);
  if (!found.is_usable) return recover<Bits>(problem, plan, found.count);
  finish_row(row, sorter, team, found);
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const BlockPlan& plan) {
  const LaunchShape shape{dim3(static_cast<unsigned>(problem.rows * plan.cluster_blocks)),
                          plan.threads, plan.shared.bytes(), plan.cluster_blocks};
  with_element_bits(problem, [&](auto bits) {
    stream.launch(block_top_k<decltype(bits)>, shape, problem, plan);
  });
}

}  // namespace jax_topk
