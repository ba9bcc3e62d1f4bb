// Sorts more winners than a block holds: tiles first, then merges of two runs at a time.
#include "ops/top_k/sampled/workspace.cuh"

namespace jax_topk {
namespace {

constexpr int kTileBits = 11, kTile = 1 << kTileBits;
constexpr int kTileThreads = 512;
constexpr int kMergeThreads = 256;
constexpr int kEach = kTile / kMergeThreads;

// The workspace holds two buffers of k items, and each pass moves the winners to the other.
JAX_TOPK_DEVICE KeyIndex* buffer(const TopKProblem& problem, const GridPlan& plan, int pass) {
  return RowWorkspace(problem, plan, blockIdx.y).items() + pass % 2 * int64_t{problem.k};
}

__global__ void __launch_bounds__(kTileThreads)
    sort_tiles(TopKProblem problem, GridPlan plan, SortLayout layout) {
  const uint32_t winners = min(problem.k, problem.window(blockIdx.y).length);
  const uint32_t first = blockIdx.x * kTile;
  if (first >= winners) return;
  const uint32_t count = min<uint32_t>(kTile, winners - first);
  const KeyIndex* from = buffer(problem, plan, 0) + first;
  KeyIndex* to = buffer(problem, plan, 1) + first;

  // The tile is in order of position, so slots break ties as well, and fill the bins evenly.
  const BucketSort sorter(layout, shared<SelectStorage>());
  for (uint32_t slot = threadIdx.x; slot < count; slot += kTileThreads) {
    sorter.items()[slot] = make_item(key_of(from[slot]), slot << (32 - kTileBits));
  }
  const KeyRange all = range_of_all(SharedList{sorter.items(), count}, count, sorter.storage());
  sorter.run(
      BestFirst{Binning(all.best, all.worst, sorter.bins())}, count, {0, count},
      [&](uint32_t place, KeyIndex item) { to[place] = from[index_of(item) >> (32 - kTileBits)]; });
}

struct Run {
  const KeyIndex* items;
  uint32_t count;
};

// How many of the first `taken` items of a merge come from `a`. A warp probes 32 places at a time.
JAX_TOPK_DEVICE uint32_t split_merge(Run a, Run b, uint32_t taken) {
  uint32_t low = taken - min(taken, b.count), high = min(taken, a.count);
  while (low < high) {
    const uint32_t step = ceil_div(high - low, 32u), probe = low + lane_id() * step;
    const bool is_taken = probe < high && a.items[probe] < b.items[taken - 1 - probe];
    const uint32_t count = __popc(__ballot_sync(kAllLanes, is_taken));
    high = min(high, low + count * step);
    if (count) low += (count - 1) * step + 1;
  }
  return low;
}

struct MergeStorage {
  KeyIndex items[kTile], merged[kTile];
  uint32_t splits[2];
};

// A block makes one tile of the merge of two runs, each 2^run_bits long.
template <typename Bits>
__global__ void __launch_bounds__(kMergeThreads)
    merge_runs(TopKProblem problem, GridPlan plan, int pass, int run_bits, bool is_last) {
  const Row<Bits> row(problem, blockIdx.y);
  const uint32_t first = blockIdx.x * kTile;
  if (first >= row.winners) return;
  const uint32_t count = min<uint32_t>(kTile, row.winners - first);
  const uint32_t run = 1u << run_bits, pair_first = first & ~(2 * run - 1);
  const Run a{buffer(problem, plan, pass) + pair_first, min(run, row.winners - pair_first)};
  const Run b{a.items + a.count, min(run, row.winners - pair_first - a.count)};
  auto& [items, merged, splits] = shared<MergeStorage>();

  const uint32_t taken = first - pair_first;
  if (warp_id() < 2) {
    const uint32_t split = split_merge(a, b, taken + warp_id() * count);
    if (lane_id() == 0) splits[warp_id()] = split;
  }
  __syncthreads();
  const uint32_t from_a = splits[1] - splits[0];
  KeyIndex own[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const uint32_t slot = min(threadIdx.x + i * kMergeThreads, count - 1);
    own[i] = slot < from_a ? a.items[splits[0] + slot] : b.items[taken + slot - splits[1]];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) items[threadIdx.x + i * kMergeThreads] = own[i];
  __syncthreads();

  // An item's place is its own number, plus the better items of the other run.
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const uint32_t slot = threadIdx.x + i * kMergeThreads;
    const uint32_t others_end = slot < from_a ? count : from_a;
    uint32_t passed = slot < from_a ? from_a : 0;
#pragma unroll
    for (uint32_t step = kTile / 2; step > 0; step /= 2) {
      if (passed + step <= others_end && items[passed + step - 1] < own[i]) passed += step;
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
  const SortLayout layout(kTile, kTile, kTile);
  stream.launch(sort_tiles, {tiles, kTileThreads, layout.bytes}, problem, plan, layout);
  with_element_bits(problem.element_bytes, [&](auto bits) {
    bool is_last = false;
    for (int pass = 1, run_bits = kTileBits; !is_last; ++pass, ++run_bits) {
      is_last = int64_t{2} << run_bits >= problem.k;
      stream.launch(merge_runs<decltype(bits)>, {tiles, kMergeThreads, sizeof(MergeStorage)},
                    problem, plan, pass, run_bits, is_last);
    }
  });
}

}  // namespace jax_topk
