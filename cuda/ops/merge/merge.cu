// merge_top_k: sorts the entries of both selections, by a part of a block, a block or a grid.
#include "ops/merge/merge.h"

#include "select/grid_sort.cuh"

namespace jax_topk {
namespace {

constexpr int kPairsThreads = 256;

// A thread for each entry counts those ahead of it.
template <typename Bits>
__global__ void __launch_bounds__(kPairsThreads)
    merge_by_pairs(const __grid_constant__ MergeProblem problem) {
  const uint32_t n = problem.result.n, block_rows = kPairsThreads / n;
  const uint32_t row_in_block = threadIdx.x / n, own = threadIdx.x % n;
  const int64_t row = int64_t{blockIdx.x} * block_rows + row_in_block;
  const bool exists = row_in_block < block_rows && row < problem.result.rows;
  const KeyIndex item = exists ? problem.item<Bits>(row, own) : kWorstItem;
  KeyIndex* items = &shared<KeyIndex>() + row_in_block * n;
  items[own] = item;
  __syncthreads();
  if (!exists) return;
  uint32_t place = 0;
#pragma unroll 4
  for (uint32_t other = 0; other < n; ++other) {
    place += other < own ? items[other] <= item : items[other] < item;
  }
  if (place < problem.result.k) problem.write<Bits>(row, place, item);
  problem.result.pad<Bits>(row, n + own, n);
}

template <typename Bits>
__global__ void __launch_bounds__(1024)
    merge_in_block(const __grid_constant__ MergeProblem problem, SortLayout layout) {
  const int64_t row = blockIdx.x;
  const BucketSort sorter(layout, shared<SelectStorage>());
#pragma unroll 2
  for (uint32_t i = threadIdx.x; i < layout.capacity; i += blockDim.x) {
    sorter.items()[i] = problem.item<Bits>(row, i);
  }
  const uint32_t real =
      sort_repeats(sorter, layout.capacity, problem.result.k,
                   [&](uint32_t place, KeyIndex item) { problem.write<Bits>(row, place, item); });
  problem.result.pad<Bits>(row, real + threadIdx.x, blockDim.x);
}

JAX_TOPK_DEVICE GridSort sort_of(const MergeProblem& problem, const GridSortPlan& plan,
                                 int64_t row) {
  const uint32_t n = problem.result.n;
  return {plan, problem.workspace(row), n, problem.workspace(row) + n};
}

template <typename Bits>
__global__ void __launch_bounds__(1024)
    sort_entries(const __grid_constant__ MergeProblem problem,
                 const __grid_constant__ GridSortPlan plan, uint32_t blocks) {
  const int64_t row = blockIdx.x / blocks;
  sort_of(problem, plan, row)
      .sort_tile(blockIdx.x % blocks, problem.result.k, problem.result.sample_seed,
                 [&](uint32_t i) { return problem.item<Bits>(row, i); });
}

template <typename Bits>
__global__ void __launch_bounds__(1024)
    merge_slices(const __grid_constant__ MergeProblem problem,
                 const __grid_constant__ GridSortPlan plan, uint32_t blocks) {
  const int64_t row = blockIdx.x / blocks;
  const uint32_t slice = blockIdx.x % blocks;
  const uint32_t end =
      sort_of(problem, plan, row)
          .merge_slice(slice, problem.result.k, [&](uint32_t place, KeyIndex item) {
            problem.write<Bits>(row, place, item);
          });
  if (slice == plan.splitters) problem.result.pad<Bits>(row, end + threadIdx.x, blockDim.x);
}

template <typename Bits>
void launch(Stream& stream, const MergeProblem& problem, const DeviceLimits& device) {
  const MergeTuning tuning = tuning_for(device, kMergeTuning);
  const int64_t rows = problem.result.rows;
  const int n = problem.result.n, wanted = min(problem.result.k, n);
  const auto grid = [&](int64_t blocks) { return dim3(static_cast<unsigned>(blocks)); };
  if (n <= tuning.all_pairs_max_n) {
    return stream.launch(merge_by_pairs<Bits>,
                         {grid(ceil_div<int64_t>(rows, kPairsThreads / n)), kPairsThreads,
                          kPairsThreads * sizeof(KeyIndex)},
                         problem);
  }
  const SortLayout layout(power_of_two_within(n, kMinSortBins, tuning.max_sort_bins), n, wanted);
  if (n <= kMaxSortTile && layout.bytes <= device.shared_bytes) {
    const int64_t wanted_threads = max<int64_t>(
        n / tuning.sorted_items_per_thread, min<int64_t>(n, tuning.threads_per_row(rows, device)));
    return stream.launch(
        merge_in_block<Bits>,
        {grid(rows), power_of_two_within(wanted_threads, 32, kMaxBlockThreads), layout.bytes},
        problem, layout);
  }
  const auto plan = plan_grid_sort(n, wanted, device, tuning);
  if (!plan) return stream.refuse("merge_top_k: no kernel for this shape");
  const uint32_t sorting = plan->sorting_blocks(n), merging = plan->slices();
  stream.launch(sort_entries<Bits>, {grid(rows * sorting), plan->threads, plan->shared_bytes},
                problem, *plan, sorting);
  stream.launch(merge_slices<Bits>, {grid(rows * merging), plan->threads, plan->shared_bytes},
                problem, *plan, merging);
}

}  // namespace

void launch_merge(Stream& stream, const MergeProblem& problem, const DeviceLimits& device) {
  MergeProblem seeded = problem;
  seeded.result.sample_seed = stream.sample_seed();
  with_element_bits(problem.result.element_bytes,
                    [&](auto bits) { launch<decltype(bits)>(stream, seeded, device); });
}

}  // namespace jax_topk
