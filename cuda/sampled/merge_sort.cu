// Sorts more winners than a block holds: tiles first, then merges of several runs at a time.
#include "sampled/bucket_sort.cuh"
#include "sampled/grid_kernels.h"
#include "sampled/workspace.cuh"

namespace jax_topk {
namespace {

constexpr int kTileBits = 11, kTile = 1 << kTileBits;
constexpr int kTileThreads = 512;
constexpr int kMergeThreads = 256;
// More runs to a merge means fewer launches, but a search in every other run for every word.
constexpr int kWayBits = 2, kWays = 1 << kWayBits;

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

// A word's place is the number of better words in all the runs of its merge.
template <typename Bits>
__global__ void __launch_bounds__(kMergeThreads)
    merge_runs(TopKProblem problem, GridPlan plan, int pass, int run_bits, bool is_last) {
  const Row<Bits> row(problem, blockIdx.y);
  const uint32_t slot = blockIdx.x * kMergeThreads + threadIdx.x;
  if (slot >= row.winners) return;
  const Word* from = buffer(problem, plan, pass);
  const Word word = from[slot];
  const uint32_t run = 1u << run_bits, own_way = (slot >> run_bits) % kWays;
  const uint32_t first = ((slot >> run_bits) - own_way) << run_bits;

  uint32_t starts[kWays - 1], sizes[kWays - 1], better[kWays - 1] = {};
#pragma unroll
  for (uint32_t i = 0; i < kWays - 1; ++i) {
    const uint64_t start = first + uint64_t{run} * (i + (i >= own_way));
    starts[i] = static_cast<uint32_t>(lesser<uint64_t>(start, row.winners));
    sizes[i] = lesser(run, row.winners - starts[i]);
  }
#pragma unroll 1
  for (uint32_t step = run; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < kWays - 1; ++i) {
      const uint32_t tried = better[i] + step;
      if (tried <= sizes[i] && __ldg(from + (starts[i] + tried - 1)) < word) better[i] = tried;
    }
  }
  uint32_t place = first + (slot & (run - 1));
#pragma unroll
  for (const uint32_t count : better) place += count;
  if (is_last) {
    row.write(place, word);
  } else {
    buffer(problem, plan, pass + 1)[place] = word;
  }
}

}  // namespace

void launch_merge_sort(Stream& stream, const TopKProblem& problem, const GridPlan& plan) {
  const auto blocks_of = [&](int64_t words) {
    return blocks_for_each_row(problem, ceil_div<int64_t>(problem.k, words));
  };
  const SharedLayout layout{kTile, kTile, kTile};
  stream.launch(sort_tiles, {blocks_of(kTile), kTileThreads, layout.bytes()}, problem, plan,
                layout);
  with_element_bits(problem, [&](auto bits) {
    bool is_last = false;
    for (int pass = 1, run_bits = kTileBits; !is_last; ++pass, run_bits += kWayBits) {
      is_last = int64_t{kWays} << run_bits >= problem.k;
      stream.launch(merge_runs<decltype(bits)>, {blocks_of(kMergeThreads), kMergeThreads}, problem,
                    plan, pass, run_bits, is_last);
    }
  });
}

}  // namespace jax_topk
