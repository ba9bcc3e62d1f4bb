// Orders more winners than a block holds, straight from the list of candidates.
#include "ops/top_k/sampled/workspace.cuh"

namespace jax_topk {
namespace {

JAX_TOPK_DEVICE GridSort sort_of(const RowWorkspace& workspace, const GridPlan& plan) {
  return {plan.slices, workspace.items(), workspace.state().listed, workspace.after_list()};
}

__global__ void __launch_bounds__(1024) sort_candidates(const __grid_constant__ TopKProblem problem,
                                                        const __grid_constant__ GridPlan plan) {
  const RowWorkspace workspace(problem, plan, blockIdx.y);
  const uint32_t winners = min(problem.k, problem.window(blockIdx.y).length);
  if (!workspace.lists_all(winners)) return;
  sort_of(workspace, plan).sort_tile(blockIdx.x, winners, problem.sample_seed, [&](uint32_t i) {
    return workspace.items()[i];
  });
}

// For when the sample misleads: each block finds some stretches of places in the row itself.
template <typename Bits>
JAX_TOPK_COLD void write_without_sample(const TopKProblem& problem, const SortLayout& layout) {
  const Row<Bits> row(problem, blockIdx.y);
  auto& storage = shared<SelectStorage>();
  for (uint32_t first = blockIdx.x * layout.capacity; first < row.winners;
       first += gridDim.x * layout.capacity) {
    __syncthreads();
    const BucketSort sorter(layout, storage.reset());
    const KeyRange all = range_of_all(row, row.length(), storage);
    const uint32_t end = min(first + layout.capacity, row.winners);
    const KeyIndex best = first ? select_rank(row, all, first, first, storage).worst + 1 : 0;
    const KeyIndex worst = select_rank(row, all, end, end, storage).worst;
    row.for_each([&](KeyIndex item) {
      if (item >= best && item <= worst) sorter.items()[atomicAdd(&storage.listed, 1u)] = item;
    });
    __syncthreads();
    sort_repeats(sorter, end - first, end - first,
                 [&](uint32_t place, KeyIndex item) { row.write(first + place, item); });
  }
}

template <typename Bits>
__global__ void __launch_bounds__(1024) write_slices(const __grid_constant__ TopKProblem problem,
                                                     const __grid_constant__ GridPlan plan) {
  const Row<Bits> row(problem, blockIdx.y);
  row.pad(blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  if (row.winners == 0) return;
  const RowWorkspace workspace(problem, plan, row.number);
  if (!workspace.lists_all(row.winners))
    return write_without_sample<Bits>(problem, plan.slices.sort);
  sort_of(workspace, plan).merge_slice(blockIdx.x, row.winners, [&](uint32_t place, KeyIndex item) {
    row.write(place, item);
  });
}

}  // namespace

void launch_slices(Stream& stream, const TopKProblem& problem, const GridPlan& plan) {
  const auto shape = [&](int64_t blocks) {
    return LaunchShape{blocks_for_each_row(problem, blocks), plan.slices.threads,
                       plan.slices.shared_bytes};
  };
  stream.launch(sort_candidates, shape(plan.slices.sorting_blocks(plan.workspace.capacity)),
                problem, plan);
  with_element_bits(problem.element_bytes, [&](auto bits) {
    stream.launch(write_slices<decltype(bits)>, shape(plan.slices.slices()), problem, plan);
  });
}

}  // namespace jax_topk
