// Top-k with the whole grid on each row: for a giant row, or a k too large for one block.
// One block samples, all blocks filter into workspace, and later launches finish.
#include "ops/top_k/sampled/staged_list.cuh"
#include "ops/top_k/sampled/workspace.cuh"
#include "select/cutoff.cuh"
#include "select/winners.cuh"

namespace jax_topk {
namespace {

template <typename Bits>
__global__ void __launch_bounds__(1024) choose_cutoffs(TopKProblem problem, GridPlan plan) {
  const Row<Bits> row(problem, blockIdx.y);
  const RowWorkspace workspace(problem, plan, row.number);
  RowState state{kWorstItem, 0, {}, 0, 0, ~0u, 0};
  if (row.winners > 0) {
    const Sample<Bits, 8> sample(row, plan.sample_depth, shared<SelectStorage>().reset());
    const float deviations = kGridDeviations * sqrtf(row.kVectorLength);
    const float margin = sample_margin(sample.expected(), deviations, 2 * row.kVectorLength);
    state.cutoff = sample.cutoff(sample.expected() + margin);

    const float sure_rank = (sample.expected_groups() - margin) * (1 - 1.f / kRankTolerance);
    if (plan.finish == Finish::kMarks && sure_rank >= 2) {
      __syncthreads();
      const KeyIndex last_sure = sample.cutoff(sure_rank - 1);
      if (last_sure < state.cutoff) state.first_unsure = last_sure + 1;
    }
  }
  if (threadIdx.x == 0) workspace.state() = state;
  if (plan.finish == Finish::kMarks) {
    if (threadIdx.x < kRadixBins) workspace.bins()[threadIdx.x] = 0;
    workspace.clear_segment_counts();
  }
}

// Writes a tile's part of the bitmap, a bit for each position.
template <typename Bits>
JAX_TOPK_DEVICE void store_marks(const Tile<Bits>& tile, uint32_t marks, uint32_t* bitmap) {
  auto* bytes = reinterpret_cast<unsigned char*>(bitmap);
  const uint32_t neighbour = sizeof(Bits) == 4 ? __shfl_xor_sync(kAllLanes, marks, 1) : 0;
#pragma unroll
  for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
    if constexpr (sizeof(Bits) == 2) {
      bytes[tile.vector(depth)] = marks >> (8 * depth);
    } else if (lane_id() % 2 == 0) {
      bytes[tile.vector(depth) / 2] = (marks >> (4 * depth) & 0xF) | neighbour >> (4 * depth) << 4;
    }
  }
}

// Lists every item up to the cutoff.
template <typename Bits>
__global__ void __launch_bounds__(kFilterThreads, kResidentFilterBlocks)
    list_candidates(TopKProblem problem, GridPlan plan) {
  const Row<Bits> row(problem, blockIdx.y);
  TileReader<Bits> reader(row, blockIdx.x, gridDim.x);
  const RowWorkspace workspace(problem, plan, row.number);
  RowState& state = workspace.state();
  const KeyIndex cutoff = state.cutoff;
  const StagedList list(workspace.list(), shared<StagedList::Storage>());
  __syncthreads();

  uint32_t best_key = ~0u;
  const auto pack = [&](uint32_t bits, uint32_t position) {
    const KeyIndex item = row.item(bits, position);
    best_key = min(best_key, key_of(item));
    return item;
  };
  const VectorTest<Bits> test(row, cutoff);
  reader.for_each(
      [&](const Tile<Bits>& tile) { tile.append(tile.passing(row, test), list, pack); });
  if (blockIdx.x == 0) append_edges(row, cutoff, workspace.list(), pack);
  list.flush();
  best_key = warp_min(best_key);
  if (lane_id() == 0 && best_key != ~0u) atomicMin(&state.best_key, best_key);
}

struct MarkingStorage {
  uint32_t bins[kRadixBins], sure;
  StagedList::Storage list;
};

// For a large k: marks the sure winners, and lists and bins the band of items that may win.
template <typename Bits>
__global__ void __launch_bounds__(kFilterThreads, kResidentFilterBlocks)
    mark_and_list_band(TopKProblem problem, GridPlan plan) {
  static_assert(kFilterThreads == kRadixBins);
  const Row<Bits> row(problem, blockIdx.y);
  TileReader<Bits> reader(row, blockIdx.x, gridDim.x);
  const RowWorkspace workspace(problem, plan, row.number);
  RowState& state = workspace.state();
  const Binning band(state.first_unsure, state.cutoff, kRadixBins);
  auto& storage = shared<MarkingStorage>();
  storage.bins[threadIdx.x] = 0;
  if (threadIdx.x == 0) storage.sure = 0;
  const StagedList list(workspace.list(), storage.list);
  __syncthreads();

  uint32_t sure = 0;
  const auto pack = [&](uint32_t bits, uint32_t position) {
    const KeyIndex item = row.item(bits, position);
    // A sure winner at the row's edge is listed too, and marked with the band's winners.
    atomicAdd(item < band.best ? &storage.sure : &storage.bins[band.bin(item)], 1u);
    return item;
  };
  const VectorTest<Bits> may_win(row, band.worst), must_win(row, band.best - 1);
  reader.for_each([&](const Tile<Bits>& tile) {
    const uint32_t marks = band.best ? tile.passing(row, must_win) : 0;
    store_marks(tile, marks, workspace.bitmap());
    if (const uint32_t marked = warp_sum(__popc(marks)); marked && lane_id() == 0) {
      workspace.count_winners(tile.vector(0) * tile.kLength, marked);
      sure += marked;
    }
    tile.append(tile.passing(row, may_win) & ~marks, list, pack);
  });
  if (blockIdx.x == 0) append_edges(row, band.worst, workspace.list(), pack);
  if (sure) atomicAdd(&storage.sure, sure);
  list.flush();
  if (const uint32_t count = storage.bins[threadIdx.x]) {
    atomicAdd(workspace.bins() + threadIdx.x, count);
  }
  if (threadIdx.x == 0 && storage.sure) atomicAdd(&state.sure, storage.sure);
}

template <typename Bits>
__global__ void __launch_bounds__(1024)
    finish_in_block(const __grid_constant__ TopKProblem problem, GridPlan plan) {
  const Row<Bits> row(problem, blockIdx.y);
  row.pad(threadIdx.x, blockDim.x);
  if (row.winners == 0) return;
  const RowWorkspace workspace(problem, plan, row.number);
  const RowState state = workspace.state();
  SelectStorage& storage = shared<SelectStorage>().reset();
  __syncthreads();
  if (!workspace.lists_all(row.winners)) {
    return select_without_sample<Bits>(problem, row.number, plan.sort);
  }
  const KeyRange all{make_item(state.best_key, 0), state.cutoff, 0, state.listed};
  select_from(row, GlobalList{workspace.items(), state.listed}, all, plan.sort, storage);
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const GridPlan& plan) {
  const dim3 one_each = blocks_for_each_row(problem, 1);
  const dim3 filters = blocks_for_each_row(problem, plan.filter_blocks);
  with_element_bits(problem.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    stream.launch(choose_cutoffs<Bits>, {one_each, 1024, sizeof(SelectStorage)}, problem, plan);
    if (plan.finish == Finish::kMarks) {
      stream.launch(mark_and_list_band<Bits>, {filters, kFilterThreads, sizeof(MarkingStorage)},
                    problem, plan);
      launch_compaction(stream, problem, plan);
      if (problem.sorted) launch_merge_sort(stream, problem, plan);
    } else {
      stream.launch(list_candidates<Bits>, {filters, kFilterThreads, sizeof(StagedList::Storage)},
                    problem, plan);
      if (plan.finish == Finish::kSlices) return launch_slices(stream, problem, plan);
      stream.launch(finish_in_block<Bits>, {one_each, 1024, plan.sort.bytes}, problem, plan);
    }
  });
}

}  // namespace jax_topk
