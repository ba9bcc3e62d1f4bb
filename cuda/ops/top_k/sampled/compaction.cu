// Completes the bitmap of winners, and reads them off it by position.
#include "ops/top_k/sampled/workspace.cuh"

namespace jax_topk {
namespace {

constexpr int kThreads = 256;
static_assert(kThreads == kRadixBins && 32 * kThreads == 1 << kSegmentStepBits);

// The band's histogram gives the bin of the last winner. Marks the items ahead of that bin and
// shortlists those in it.
template <typename Bits>
__global__ void __launch_bounds__(kThreads) split_band(TopKProblem problem, GridPlan plan) {
  const Row<Bits> row(problem, blockIdx.y);
  const RowWorkspace workspace(problem, plan, row.number);
  RowState& state = workspace.state();
  const uint32_t listed = state.listed, sure = state.sure;
  auto& storage = shared<SelectStorage>();
  const uint32_t count = storage.select.histograms[0].counts[threadIdx.x] =
      workspace.bins()[threadIdx.x];
  const uint32_t in_band = block_prefix_sum(count, storage.scan).total;
  if (listed > plan.workspace.capacity || sure >= row.winners || sure + in_band < row.winners) {
    return;
  }

  const Binning band(state.first_unsure, state.cutoff, kRadixBins);
  const KeyRange range = RadixSelect<Block>(storage.select).find_bin(band, sure, row.winners);
  if (blockIdx.x == 0 && threadIdx.x == 0) state.range = range;
  const bool fits = range.inside <= plan.workspace.shortlist_capacity;
  for (uint32_t first = blockIdx.x * kThreads; first < listed; first += gridDim.x * kThreads) {
    const KeyIndex item =
        first + threadIdx.x < listed ? workspace.items()[first + threadIdx.x] : kWorstItem;
    workspace.mark_together(item < range.best, row.position(item));
    if (fits && item >= range.best && item <= range.worst && item != kWorstItem) {
      workspace.after_list()[atomicAdd(&state.shortlisted, 1u)] = item;
    }
  }
}

template <typename Bits>
__global__ void __launch_bounds__(1024) mark_last_winners(TopKProblem problem, GridPlan plan) {
  const Row<Bits> row(problem, blockIdx.y);
  if (row.winners == 0) return;
  const RowWorkspace workspace(problem, plan, row.number);
  const RowState state = workspace.state();
  SelectStorage& storage = shared<SelectStorage>().reset();
  const auto mark_winners = [&](const auto& source, KeyRange range) {
    const KeyIndex last = select_rank(source, range, row.winners, row.winners, storage).worst;
    source.for_each([&](KeyIndex item) {
      if (item >= range.best && item <= last) workspace.mark(row.position(item));
    });
  };

  if (state.range.inside > 0) {
    __syncthreads();
    mark_winners(state.shortlisted ? GlobalList{workspace.after_list(), state.shortlisted}
                                   : GlobalList{workspace.items(), state.listed},
                 state.range);
  } else {  // The sample misled: start again, from the row itself.
    workspace.clear_segment_counts();
    for (uint32_t i = threadIdx.x; i < ceil_div(row.end, 32u); i += blockDim.x) {
      workspace.bitmap()[i] = 0;
    }
    mark_winners(row, range_of_all(row, row.length(), storage));
  }
}

struct SegmentStorage {
  ScanStorage scan;
  uint16_t offsets[32 * kThreads];
};

// A block for each segment. Positions pass through shared memory so that writes are whole runs.
template <typename Bits>
__global__ void __launch_bounds__(kThreads) write_marked(TopKProblem problem, GridPlan plan) {
  const Row<Bits> row(problem, blockIdx.y);
  row.pad(blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
  const RowWorkspace workspace(problem, plan, row.number);
  uint32_t remaining = workspace.segment_counts()[blockIdx.x];
  if (remaining == 0) return;
  auto& storage = shared<SegmentStorage>();
  uint16_t* offsets = storage.offsets;

  uint32_t earlier = 0;
  for (uint32_t i = threadIdx.x; i < blockIdx.x; i += kThreads) {
    earlier += workspace.segment_counts()[i];
  }
  uint32_t place = block_prefix_sum(earlier, storage.scan).total;
  for (uint32_t first = blockIdx.x << plan.workspace.segment_bits; remaining && first < row.end;
       first += 32 * kThreads) {
    const uint32_t own = 32 * threadIdx.x;
    uint32_t marks = first + own < row.end ? workspace.bitmap()[(first + own) / 32] : 0;
    __syncthreads();
    const PrefixSum slots = block_prefix_sum(__popc(marks), storage.scan);
    for (uint32_t slot = slots.before; marks; ++slot) offsets[slot] = own + pop_lowest_bit(marks);
    __syncthreads();
    gather_entries(row.origin + first, offsets, slots.total,
                   [&](uint32_t slot, uint32_t bits, uint32_t offset) {
                     if (problem.sorted) {
                       workspace.items()[place + slot] = row.item(bits, first + offset);
                     } else {
                       row.write(place + slot, bits, first + offset);
                     }
                   });
    place += slots.total;
    remaining -= slots.total;
  }
}

}  // namespace

void launch_compaction(Stream& stream, const TopKProblem& problem, const GridPlan& plan) {
  const int band_blocks = min(plan.filter_blocks, ceil_div(problem.k / 2 + 1, kThreads));
  with_element_bits(problem.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    stream.launch(split_band<Bits>,
                  {blocks_for_each_row(problem, band_blocks), kThreads, sizeof(SelectStorage)},
                  problem, plan);
    stream.launch(mark_last_winners<Bits>,
                  {blocks_for_each_row(problem, 1), 1024, sizeof(SelectStorage)}, problem, plan);
    stream.launch(
        write_marked<Bits>,
        {blocks_for_each_row(problem, plan.workspace.segments), kThreads, sizeof(SegmentStorage)},
        problem, plan);
  });
}

}  // namespace jax_topk
