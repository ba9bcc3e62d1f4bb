// Sorts more winners than a block holds: tiles first, then merges of two runs at a time.
#include "ops/top_k/sampled/grid.h"
#include "ops/top_k/sampled/workspace.cuh"
#include "select/bucket_sort.cuh"

namespace jax_topk {
namespace {

constexpr int kTileBits = 11, kTile = 1 << kTileBits;
constexpr int kTileThreads = 512;
constexpr int kMergeThreads = 256;
constexpr int kEach = kTile / kMergeThreads;

// The workspace holds two buffers of k words, and each pass moves the winners to the other.
JAX_TOPK_DEVICE Word* buffer(const TopKProblem& problem, const GridPlan& plan, int pass) {
  return RowWorkspace(problem, plan, blockIdx.y).words() + pass % 2 * int64_t{problem.k};
}

__global__ void __launch_bounds__(kTileThreads)
    sort_tiles(TopKProblem problem, GridPlan plan, SharedLayout layout) {
  const uint32_t winners = lesser(problem.k, problem.window(blockIdx.y).length);
  const uint32_t first = blockIdx.x * kTile;
  if (first >= winners) return;
  const uint32_t count = lesser<uint32_t>(kTile, winners - first);
  const Word* from = buffer(problem, plan, 0) + first;
  Word* to = buffer(problem, plan, 1) + first;

  // The tile is in order of position, so slots break ties as well, and fill the bins evenly.
  const BucketSort sorter(layout);
  for (uint32_t slot = threadIdx.x; slot < count; slot += kTileThreads) {
    sorter.words()[slot] = make_word(high_half(from[slot]), slot << (32 - kTileBits));
  }
  const Bracket all = bracket_all(SharedList{sorter.words(), count}, count, BlockScratch::get());
  sorter.run(
      BestFirst{Binning(all.best, all.worst, sorter.bins())}, count, count,
      [&](uint32_t place, Word word) { to[place] = from[low_half(word) >> (32 - kTileBits)]; });
}

struct Run {
  const Word* words;
  uint32_t count;
};

// How many of the first `taken` words of a merge come from `a`. A warp probes 32 places at a time.
JAX_TOPK_DEVICE uint32_t split_merge(Run a, Run b, uint32_t taken) {
  uint32_t low = taken - lesser(taken, b.count), high = lesser(taken, a.count);
  while (low < high) {
    const uint32_t step = ceil_div(high - low, 32u), probe = low + lane_id() * step;
    const bool is_taken = probe < high && a.words[probe] < b.words[taken - 1 - probe];
    const uint32_t count = __popc(__ballot_sync(kAllLanes, is_taken));
    high = lesser(high, low + count * step);
    if (count) low += (count - 1) * step + 1;
  }
  return low;
}

// A block makes one tile of the merge of two runs, each 2^run_bits long.
template <typename Bits>
__global__ void __launch_bounds__(kMergeThreads)
    merge_runs(TopKProblem problem, GridPlan plan, int pass, int run_bits, bool is_last) {
  const Row<Bits> row(problem, blockIdx.y);
  const uint32_t first = blockIdx.x * kTile;
  if (first >= row.winners) return;
  const uint32_t count = lesser<uint32_t>(kTile, row.winners - first);
  const uint32_t run = 1u << run_bits, pair_first = first & ~(2 * run - 1);
  const Run a{buffer(problem, plan, pass) + pair_first, lesser(run, row.winners - pair_first)};
  const Run b{a.words + a.count, lesser(run, row.winners - pair_first - a.count)};
  Word* words = reinterpret_cast<Word*>(shared_memory());
  Word* merged = words + kTile;
  auto* splits = reinterpret_cast<uint32_t*>(merged + kTile);

  const uint32_t taken = first - pair_first;
  if (warp_id() < 2) {
    const uint32_t split = split_merge(a, b, taken + warp_id() * count);
    if (lane_id() == 0) splits[warp_id()] = split;
  }
  __syncthreads();
  const uint32_t from_a = splits[1] - splits[0];
  Word own[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const uint32_t slot = lesser(threadIdx.x + i * kMergeThreads, count - 1);
    own[i] = slot < from_a ? a.words[splits[0] + slot] : b.words[taken + slot - splits[1]];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) words[threadIdx.x + i * kMergeThreads] = own[i];
  __syncthreads();

  // A word's place is its own number, plus the better words of the other run.
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const uint32_t slot = threadIdx.x + i * kMergeThreads;
    const uint32_t others_end = slot < from_a ? count : from_a;
    uint32_t passed = slot < from_a ? from_a : 0;
#pragma unroll
    for (uint32_t step = kTile / 2; step > 0; step /= 2) {
      if (passed + step <= others_end && words[passed + step - 1] < own[i]) passed += step;
    }
    if (slot < count) merged[slot + passed - from_a] = own[i];
  }
  __syncthreads();
  for (uint32_t slot = threadIdx.x; slot < count; slot += kMergeThreads) {
    if (is_last) {
      row.write(first + slot, merged[slot]);
    } else {
      buffer(problem, plan, pass + 1)[first + slot] = merged[slot];
    }
  }
}

}  // namespace

void launch_merge_sort(Stream& stream, const TopKProblem& problem, const GridPlan& plan) {
  const dim3 tiles = blocks_for_each_row(problem, ceil_div<int64_t>(problem.k, kTile));
  const SharedLayout layout{kTile, kTile, kTile};
  stream.launch(sort_tiles, {tiles, kTileThreads, layout.bytes()}, problem, plan, layout);
  with_element_bits(problem.element_bytes, [&](auto bits) {
    bool is_last = false;
    for (int pass = 1, run_bits = kTileBits; !is_last; ++pass, ++run_bits) {
      is_last = int64_t{2} << run_bits >= problem.k;
      stream.launch(merge_runs<decltype(bits)>, {tiles, kMergeThreads, 2 * 8 * kTile + 8}, problem,
                    plan, pass, run_bits, is_last);
    }
  });
}

}  // namespace jax_topk
