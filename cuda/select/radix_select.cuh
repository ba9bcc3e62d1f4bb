// Radix selection: a block narrows a range of words down to the one of a given rank.
#pragma once

#include "collectives/block.cuh"
#include "ops/top_k/sampled/workspace_layout.cuh"
#include "select/binning.cuh"

namespace jax_topk {

// A range whose words weigh `inside`, with better ones that weigh `before` ahead of it.
template <typename Sum>
struct BracketOf {
  Word best, worst;
  Sum before, inside;

  JAX_TOPK_DEVICE Sum through() const { return before + inside; }
};
using Bracket = BracketOf<uint32_t>;  // Each word weighs 1.

JAX_TOPK_DEVICE Bracket bracket_of(Extent keys, uint32_t count) {
  return {make_word(keys.least, 0), make_word(keys.most, ~0u), 0, count};
}

// The start of a block's shared memory.
struct BlockScratch {
  alignas(16) uint32_t bins[kDescentBins + 1];  // Zero between rounds, but for the spare one.
  Bracket found;
  uint2 extents[2][32];
  uint32_t sums[32];
  uint32_t count;
  uint32_t bucketed;

  JAX_TOPK_DEVICE static BlockScratch& get() {
    return *reinterpret_cast<BlockScratch*>(shared_memory());
  }

  // A barrier must follow.
  JAX_TOPK_DEVICE static BlockScratch& cleared() {
    BlockScratch& scratch = get();
    clear_words(scratch.bins, kDescentBins);
    if (threadIdx.x == 0) scratch.count = 0;
    return scratch;
  }
};
static_assert(sizeof(BlockScratch) <= kBlockScratchBytes);

// A warp has eight bins in each lane. Finds the one where the running sum reaches `target`.
template <typename Sum>
JAX_TOPK_DEVICE void search_bins(const Sum (&bins)[8], const Binning& binning, Sum before,
                                 Sum target, BracketOf<Sum>& result) {
  static_assert(kDescentBins == 32 * 8);
  Sum sum = 0;
#pragma unroll
  for (const Sum weight : bins) sum += weight;
  Sum through = before + warp_inclusive_sum(sum) - sum;
  if (through >= target || target > through + sum) return;
  BracketOf<Sum> found;
  uint32_t bin = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (through < target) bin = i, found.before = through, found.inside = bins[i];
    through += bins[i];
  }
  binning.ends(8 * lane_id() + bin, found.best, found.worst);
  result = found;
}

// Finds the bin that holds the word of `rank`, counting from 1, and empties the bins.
JAX_TOPK_DEVICE Bracket find_bin(const Binning& binning, uint32_t before, uint32_t rank,
                                 BlockScratch& scratch) {
  __syncthreads();
  if (warp_id() == 0) {
    uint4* own = reinterpret_cast<uint4*>(scratch.bins) + 2 * lane_id();
    const uint4 a = own[0], b = own[1];
    own[0] = own[1] = uint4{};
    const uint32_t counts[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    search_bins(counts, binning, before, rank, scratch.found);
  }
  __syncthreads();
  return scratch.found;
}

// Narrows `bracket`, which must hold the word of `rank`, until at most `most` words are as good as
// its worst end. A round takes at least five bits off the range, and words differ, so it ends.
template <typename Source>
JAX_TOPK_DEVICE Bracket descend(const Source& source, Bracket bracket, uint32_t rank, uint32_t most,
                                BlockScratch& scratch) {
#pragma unroll 1
  while (bracket.through() > most) {
    const Binning binning(bracket.best, bracket.worst, kDescentBins);
    source.for_each([&](Word word) {
      const uint32_t bin = binning.bin(word);
      atomicAdd(&scratch.bins[binning.covers(word) ? bin : kDescentBins], 1u);
    });
    bracket = find_bin(binning, bracket.before, rank, scratch);
  }
  return bracket;
}

// A bracket around all the words of `source`, which has `count`.
template <typename Source>
JAX_TOPK_DEVICE Bracket bracket_all(const Source& source, uint32_t count, BlockScratch& scratch) {
  Extent keys[1];
  source.for_each([&](Word word) { keys[0].include(high_half(word)); });
  block_extents(keys, scratch.extents);
  return bracket_of(keys[0], count);
}

}  // namespace jax_topk
