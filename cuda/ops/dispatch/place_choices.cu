// Every block of group_slots reads all that it sorts. So a long list of few experts is sorted in
// chunks, and a second launch moves each expert's run in each chunk to its place in the whole.
#include "ops/dispatch/place_choices.h"

#include "collectives/block.cuh"
#include "ops/dispatch/group_slots.h"
#include "ops/top_k/tuning.h"

namespace jax_topk {
namespace {

constexpr int kThreads = 1024;

// A block for each chunk.
__global__ void __launch_bounds__(kThreads)
    join_chunks(SlotsProblem chunked, uint32_t* all_starts) {
  const int64_t list = blockIdx.x / chunked.chunks;
  const uint32_t own = blockIdx.x % chunked.chunks, width = chunked.rows + 1;
  const uint32_t* starts = chunked.starts + list * chunked.chunks * width;
  // For each expert: the choices of earlier experts in all chunks, and in the earlier chunks.
  auto* in_all = reinterpret_cast<uint32_t*>(shared_memory());
  uint32_t* in_earlier = in_all + round_up(width, 4u);
  clear_words(in_all, 2 * round_up(width, 4u));
  __syncthreads();
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < chunked.chunks * width; i += kThreads) {
    const uint32_t start = __ldg(starts + i);
    atomicAdd(in_all + i % width, start);
    atomicAdd(in_earlier + i % width, i < own * width ? start : 0);
  }
  __syncthreads();

  for (uint32_t expert = threadIdx.x; own == 0 && expert < width; expert += kThreads) {
    all_starts[list * width + expert] = in_all[expert];
  }
  const int64_t end = list * chunked.count + chunked.first_slot(own + 1);
  for (int64_t slot = list * chunked.count + chunked.first_slot(own) + threadIdx.x; slot < end;
       slot += kThreads) {
    const uint32_t expert = __ldg(chunked.indices + slot);
    if (expert >= chunked.rows) continue;
    const uint32_t rank_in_chunk = chunked.slots[slot] - __ldg(starts + own * width + expert);
    chunked.slots[slot] =
        in_all[expert] + (in_earlier[expert + 1] - in_earlier[expert]) + rank_in_chunk;
  }
}

}  // namespace

void launch_place_choices(Stream& stream, const DispatchProblem& problem,
                          const DeviceLimits& device) {
  SlotsProblem sort{problem.batches,
                    problem.tokens * problem.choices,
                    problem.experts,
                    problem.chosen,
                    problem.starts,
                    problem.places,
                    true};
  const uint32_t most_chunks = most_dispatch_chunks(problem.experts);
  if (most_chunks == 0 || sort.count < Tuning::kLeastChoicesToChunk)
    return launch_group_slots(stream, sort, device);
  sort.chunks = lesser(most_chunks, sort.count / Tuning::kLeastChunkChoices);
  sort.starts = problem.chunk_starts;
  launch_group_slots(stream, sort, device);
  const LaunchShape shape{dim3(static_cast<unsigned>(problem.batches * sort.chunks)), kThreads,
                          8 * round_up<int>(problem.experts + 1, 4)};
  stream.launch(join_chunks, shape, sort, problem.starts);
}

}  // namespace jax_topk
