// merge_top_k: sorts the entries of both selections, by a part of a block, a block or a grid. A few
// winners need no sort.
#include "ops/merge/merge.h"

#include "collectives/cluster_reduce.cuh"
#include "collectives/lane_group.cuh"
#include "select/grid_sort.cuh"
#include "select/sorting_network.cuh"

namespace jax_topk {
namespace {

// A group of lanes sorts a row in its registers. The result passes through shared memory, so that
// neighbouring lanes write neighbouring places.
template <typename Bits, int kRegisters>
__global__ void __launch_bounds__(kLaneGroupThreads)
    merge_by_network(const __grid_constant__ MergeProblem problem, int row_lanes) {
  const LaneGroup group(row_lanes);
  const bool exists = group.row < problem.result.rows;
  const int n = problem.result.n;
  KeyIndex items[kRegisters];
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    const int place = i * row_lanes + group.member;
    const KeyIndex item = problem.item<Bits>(exists ? group.row : 0, min(place, n - 1));
    items[i] = place < n ? item : kWorstItem;
  }
  sort_list(items, row_lanes);
  KeyIndex* staged = &shared<KeyIndex>() + (threadIdx.x - group.member) * (kRegisters + 1);
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) staged[group.member * (kRegisters + 1) + i] = items[i];
  __syncwarp();
  if (!exists) return;
#pragma unroll 2
  for (int place = group.member; place < problem.result.k; place += row_lanes) {
    problem.write<Bits>(group.row, place,
                        place < n ? staged[place + place / kRegisters] : kWorstItem);
  }
}

template <typename Bits>
__global__ void __launch_bounds__(1024)
    merge_in_block(const __grid_constant__ MergeProblem problem, SortLayout layout) {
  const int64_t row = blockIdx.x;
  const BucketSort sorter(layout, shared<SelectStorage>());
  load_all(sorter.items(), layout.capacity, [&](uint32_t i) { return problem.item<Bits>(row, i); });
  const uint32_t real =
      sort_repeats(sorter, layout.capacity, problem.result.k,
                   [&](uint32_t place, KeyIndex item) { problem.write<Bits>(row, place, item); });
  problem.result.pad<Bits>(row, real + threadIdx.x, blockDim.x);
}

struct RoundsStorage {
  WarpResults bests[2];
  uint32_t taken;
};

// For a few winners. In each round, every thread whose best item is the block's gives that up.
template <typename Bits>
__global__ void __launch_bounds__(1024)
    merge_by_rounds(const __grid_constant__ MergeProblem problem, SharedArray<KeyIndex> list) {
  auto& [bests, taken] = shared<RoundsStorage>();
  const uint32_t n = problem.result.n, k = problem.result.k;
  KeyIndex* items = list.data();
  if (threadIdx.x == 0) taken = 0;
  load_all<8>(items, n, [&](uint32_t i) { return problem.item<Bits>(blockIdx.x, i); });
  KeyIndex own = kWorstItem;
  uint32_t own_place = 0;
#pragma unroll 1
  for (uint32_t round = 0; round < k; ++round) {
    if (own == kWorstItem) {
#pragma unroll 4
      for (uint32_t i = threadIdx.x; i < n; i += blockDim.x) {
        if (items[i] < own) own = items[i], own_place = i;
      }
    }
    if (cluster_best(Cluster::of_block(1), own, bests[round % 2]) != own) continue;
    if (const uint32_t place = atomicAdd(&taken, 1u); place < k)
      problem.write<Bits>(blockIdx.x, place, own);
    if (own != kWorstItem) items[own_place] = own = kWorstItem;
  }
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
  const int64_t idle_lanes = tuning.idle_lanes_per_row(rows, device);
  const bool is_thin = n <= 4 * clamp<int64_t>(idle_lanes, 2, 32);
  if (is_thin || (n <= tuning.network_max_n && idle_lanes < tuning.min_idle_lanes_for_a_block)) {
    const int registers = is_thin ? 4 : 16,
              lanes = power_of_two_within(ceil_div(n, registers), 1, 32);
    return stream.launch(is_thin ? merge_by_network<Bits, 4> : merge_by_network<Bits, 16>,
                         lane_group_launch<KeyIndex>(rows, lanes, lanes * (registers + 1)), problem,
                         lanes);
  }
  LaunchShape rounds{grid(rows), 0, sizeof(RoundsStorage)};
  SharedArray<KeyIndex> list;
  append(list, n, rounds.shared_bytes);
  if (problem.result.k <= tuning.max_rounds && rounds.shared_bytes <= device.shared_bytes) {
    rounds.threads = power_of_two_within(clamp<int64_t>(tuning.threads_per_row(rows, device),
                                                        n / tuning.max_items_for_rounds, n / 2),
                                         32, kMaxBlockThreads);
    return stream.launch(merge_by_rounds<Bits>, rounds, problem, list);
  }
  const SortLayout layout(power_of_two_within(n, kMinSortBins, tuning.max_sort_bins), n, wanted);
  const bool fills_chip = rows * tuning.multiprocessors_per_block_row >= device.multiprocessors;
  if ((n <= kMaxSortTile || fills_chip) && layout.bytes <= device.shared_bytes) {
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
