// Every block of group_slots reads all that it sorts. So a long list of few experts is sorted in
// chunks, and a second launch moves each expert's run in each chunk to its place in the whole.
#include "collectives/block.cuh"
#include "ops/dispatch/dispatch.h"

namespace jax_topk {
namespace {

constexpr int kThreads = 1024;

// For each expert: the choices of earlier experts in all chunks, and in the earlier chunks.
struct alignas(8) ChoicesBefore {
  uint32_t in_all, in_earlier;
};

// A block for each chunk.
__global__ void __launch_bounds__(kThreads)
    join_chunks(SlotsProblem chunked, uint32_t* all_starts) {
  const int64_t list = blockIdx.x / chunked.chunks;
  const uint32_t own = blockIdx.x % chunked.chunks, width = chunked.rows + 1;
  const uint32_t* starts = chunked.starts + list * chunked.chunks * width;
  ChoicesBefore* before = &shared<ChoicesBefore>();
  clear(before, round_up(width, 2u));
  __syncthreads();
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < chunked.chunks * width; i += kThreads) {
    const uint32_t start = __ldg(starts + i);
    atomicAdd(&before[i % width].in_all, start);
    atomicAdd(&before[i % width].in_earlier, i < own * width ? start : 0);
  }
  __syncthreads();

  for (uint32_t expert = threadIdx.x; own == 0 && expert < width; expert += kThreads) {
    all_starts[list * width + expert] = before[expert].in_all;
  }
  const int64_t end = list * chunked.count + chunked.first_slot(own + 1);
  for (int64_t slot = list * chunked.count + chunked.first_slot(own) + threadIdx.x; slot < end;
       slot += kThreads) {
    const uint32_t expert = __ldg(chunked.indices + slot);
    if (expert >= chunked.rows) continue;
    const uint32_t rank_in_chunk = chunked.slots[slot] - __ldg(starts + own * width + expert);
    chunked.slots[slot] = before[expert].in_all +
                          (before[expert + 1].in_earlier - before[expert].in_earlier) +
                          rank_in_chunk;
  }
}

}  // namespace

void launch_place_choices(Stream& stream, const DispatchProblem& problem,
                          const DeviceLimits& device) {
  SlotsProblem sort{problem.batches, problem.tokens * problem.choices, problem.experts};
  sort.indices = problem.chosen, sort.starts = problem.starts, sort.slots = problem.places;
  sort.gives_places = true;
  const DispatchTuning tuning = tuning_for(device, kDispatchTuning);
  const uint32_t max_chunks = max_dispatch_chunks(problem.experts);
  if (max_chunks == 0 || sort.count < tuning.min_choices_to_chunk)
    return launch_group_slots(stream, sort, device);
  sort.chunks = min(max_chunks, sort.count / tuning.min_chunk_choices);
  sort.starts = problem.chunk_starts;
  launch_group_slots(stream, sort, device);
  const LaunchShape shape{dim3(static_cast<unsigned>(problem.batches * sort.chunks)), kThreads,
                          round_up<int>(problem.experts + 1, 2) * int{sizeof(ChoicesBefore)}};
  stream.launch(join_chunks, shape, sort, problem.starts);
}

}  // namespace jax_topk
