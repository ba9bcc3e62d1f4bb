// Each block owns a range of rows and reads the whole list, which the L2 cache holds. So no block
// needs anything from another, and one launch does what a radix sort needs six for.
#include "group_slots.h"

#include "pieces/block.cuh"

namespace jax_topk {
namespace {

constexpr uint32_t kBlockRows = 256;
constexpr int kInFlight = 8;
constexpr uint32_t kNoRow = ~0u;

// Shows each warp one stretch of the list, in order and 32 slots at a time.
template <typename Visit>
JAX_TOPK_DEVICE void for_each_slot(const uint32_t* indices, uint32_t count, Visit visit) {
  const uint32_t stretch = round_up(ceil_div(count, warp_count()), 32u);
  const uint32_t end = lesser(count, (warp_id() + 1) * stretch);
#pragma unroll 1
  for (uint32_t first = warp_id() * stretch; first < end; first += 32 * kInFlight) {
    uint32_t rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t slot = first + 32 * i + lane_id();
      rows[i] = slot < end ? __ldg(indices + slot) : kNoRow;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) visit(first + 32 * i + lane_id(), rows[i]);
  }
}

__global__ void __launch_bounds__(1024) group_slots(SlotsProblem problem, uint32_t blocks) {
  const int64_t list = blockIdx.x / blocks;
  const uint32_t first_row = blockIdx.x % blocks * kBlockRows;
  const uint32_t own_rows = lesser(kBlockRows, problem.rows - first_row);
  const uint32_t* indices = problem.indices + list * problem.count;
  auto& sums = *reinterpret_cast<uint32_t (*)[2][32]>(shared_memory());
  auto* cursors = reinterpret_cast<uint32_t (*)[kBlockRows]>(&sums + 1);  // For each warp.
  uint32_t* own_cursors = cursors[warp_id()];

  for (uint32_t row = lane_id(); row < kBlockRows; row += 32) own_cursors[row] = 0;
  __syncwarp();
  uint32_t earlier = 0;
  for_each_slot(indices, problem.count, [&](uint32_t, uint32_t row) {
    earlier += row < first_row;
    if (row - first_row < own_rows) atomicAdd(own_cursors + (row - first_row), 1u);
  });
  earlier = block_prefix_sum(earlier, sums[0]).total;

  // A thread for each row turns the warps' counts into the places where they write.
  uint32_t size = 0;
  if (threadIdx.x < kBlockRows) {
    for (uint32_t warp = 0; warp < warp_count(); ++warp) size += cursors[warp][threadIdx.x];
  }
  uint32_t place = earlier + block_prefix_sum(size, sums[1]).before;
  if (threadIdx.x < kBlockRows && threadIdx.x <= own_rows) {
    problem.starts[list * (problem.rows + int64_t{1}) + first_row + threadIdx.x] = place;
    for (uint32_t warp = 0; warp < warp_count(); ++warp) {
      const uint32_t count = cursors[warp][threadIdx.x];
      cursors[warp][threadIdx.x] = place;
      place += count;
    }
  }
  __syncthreads();

  for_each_slot(indices, problem.count, [&](uint32_t slot, uint32_t row) {
    const bool is_own = row - first_row < own_rows;
    if (!__any_sync(kAllLanes, is_own)) return;
    const uint32_t peers = __match_any_sync(kAllLanes, is_own ? row : kNoRow);
    const uint32_t ahead = __popc(peers & ((1u << lane_id()) - 1));
    const uint32_t cursor = is_own ? own_cursors[row - first_row] : 0;
    __syncwarp();
    if (is_own) problem.slots[list * problem.count + cursor + ahead] = slot;
    if (is_own && ahead == 0) own_cursors[row - first_row] = cursor + __popc(peers);
    __syncwarp();
  });
}

}  // namespace

void launch_group_slots(Stream& stream, const SlotsProblem& problem) {
  const uint32_t blocks = problem.rows / kBlockRows + 1;  // The end of the last row is a start too.
  const int threads = problem.count > 4096 ? 1024 : kBlockRows;
  const LaunchShape shape{dim3(static_cast<unsigned>(problem.lists * blocks)), threads,
                          4 * (2 * 32 + threads / 32 * int{kBlockRows})};
  stream.launch(group_slots, shape, problem, blocks);
}

}  // namespace jax_topk
