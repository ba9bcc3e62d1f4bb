// Top-k of long rows in one launch: a block, or a cluster of blocks, for each row.
#include "sampled/filter.cuh"
#include "sampled/finish.cuh"
#include "sampled/sample.cuh"
#include "top_k.h"

namespace jax_topk {
namespace {

// The blocks that share a row. Each draws the same sample, so they agree on a cutoff unasked.
struct Team {
  uint32_t block, blocks;

  JAX_TOPK_DEVICE bool is_leader() const { return block == 0; }

  // Tells every block how many candidates the others hold.
  JAX_TOPK_DEVICE PrefixSum share_counts(int attempt, BlockScratch& scratch) const {
    __syncthreads();
    if (blocks == 1) return {0, scratch.count};
    if (attempt == 0) cluster_wait();  // The other blocks have started.
    uint32_t* counts = scratch.cluster_counts[attempt];
    if (threadIdx.x < blocks) *in_cluster_block(counts + block, threadIdx.x) = scratch.count;
    cluster_arrive();
    cluster_wait();
    const uint32_t count = lane_id() < blocks ? counts[lane_id()] : 0;
    return {warp_sum(lane_id() < block ? count : 0), warp_sum(count)};
  }

  JAX_TOPK_DEVICE void send_to_leader(Word* words, uint32_t count, uint32_t first_slot) const {
    if (blocks == 1) return;
    if (!is_leader()) {
      Word* slots = in_cluster_block(words + first_slot, 0);
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) slots[i] = words[i];
    }
    cluster_arrive();
    cluster_wait();
  }
};

JAX_TOPK_DEVICE uint32_t row_of_block(const BlockPlan& plan) {
  return blockIdx.x >> (__ffs(plan.cluster_blocks) - 1);
}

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
  PrefixSum slots;  // This block's first slot in the leader's list, and that list's length.
  bool is_usable;   // There are enough of them, and they all fit.
};

// `rank_scale` corrects the sample after an attempt that it misled.
template <typename Bits>
JAX_TOPK_DEVICE Candidates read_row(const Row<Bits>& row, const BlockPlan& plan, Team team,
                                    int attempt, float rank_scale) {
  BlockScratch& scratch = BlockScratch::get();
  const uint32_t capacity = plan.shared.capacity;
  TileReader<Bits> reader(row, team.block, team.blocks);
  Word cutoff = kWorstWord;
  if (row.length() <= capacity) {
    __syncthreads();
  } else {
    const Sample<Bits> sample(row, plan.sample_depth, scratch);
    const float margin = sample_margin(sample.expected(), kDeviations, row.kVectorLength);
    cutoff = row.to_vector_end(sample.cutoff(rank_scale * (sample.expected() + margin)));
  }
  collect(row, reader, team, cutoff, {candidate_words(plan.shared), &scratch.count, capacity});
  const PrefixSum slots = team.share_counts(attempt, scratch);
  return {cutoff, slots, slots.total >= row.winners && slots.total <= capacity};
}

template <typename Bits>
JAX_TOPK_DEVICE void finish_row(const Row<Bits>& row, const BucketSort& sorter, Team team,
                                const Candidates& found) {
  team.send_to_leader(sorter.words(), BlockScratch::get().count, found.slots.before);
  if (!team.is_leader()) return;
  write_winners(row, sorter, found.slots.total, found.cutoff,
                [&](Word stored) { return row.word(high_half(stored), low_half(stored)); });
}

// The sample misled: its cutoff kept `kept` entries. Corrects it, or else does without.
template <typename Bits>
JAX_TOPK_COLD void recover(const TopKProblem& problem, const BlockPlan& plan, Team team,
                           uint32_t kept) {
  const Row<Bits> row(problem, row_of_block(plan));
  float rank_scale = 1;
  for (int attempt = 1; attempt < kSampleAttempts; ++attempt) {
    rank_scale *= lesser(4.0f, 0.5f * (row.winners + plan.shared.capacity) / (kept + 1));
    __syncthreads();
    if (threadIdx.x == 0) BlockScratch::get().count = 0;
    const BucketSort sorter(plan.shared);
    const Candidates found = read_row(row, plan, team, attempt, rank_scale);
    if (found.is_usable) return finish_row(row, sorter, team, found);
    kept = found.slots.total;
  }
  if (team.is_leader()) select_without_sample<Bits>(problem, row.number, plan.shared);
}

template <typename Bits>
__global__ void __launch_bounds__(1024) block_top_k(const __grid_constant__ TopKProblem problem,
                                                    const __grid_constant__ BlockPlan plan) {
  const Row<Bits> row(problem, row_of_block(plan));
  Team team{blockIdx.x & (plan.cluster_blocks - 1), static_cast<uint32_t>(plan.cluster_blocks)};
  if (row.length() <= plan.shared.capacity) {
    if (!team.is_leader()) return;
    team.blocks = 1;
  }
  if (team.is_leader()) row.pad(threadIdx.x, blockDim.x);
  if (row.winners == 0) return;
  if (team.blocks > 1) cluster_arrive_relaxed();
  BlockScratch::cleared();
  const BucketSort sorter(plan.shared);

  const Candidates found = read_row(row, plan, team, 0, 1);
  if (!found.is_usable) return recover<Bits>(problem, plan, team, found.slots.total);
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
