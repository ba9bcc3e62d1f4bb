// Each block owns a range of rows and reads the whole list, which the L2 cache holds. So no block
// needs anything from another, and one launch does what a radix sort needs six for.
#include "collectives/block.cuh"
#include "ops/dispatch/dispatch.h"

namespace jax_topk {
namespace {

constexpr int kInFlight = 16;
constexpr uint32_t kNoRow = ~0u;

// Shows each warp one stretch of the list, in order and 32 slots at a time.
template <typename Visit>
JAX_TOPK_DEVICE void for_each_slot(const uint32_t* indices, uint32_t count, Visit visit) {
  const uint32_t stretch = round_up(ceil_div(count, warp_count()), 32u);
  const uint32_t end = min(count, (warp_id() + 1) * stretch);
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

struct SlotsStorage {
  ScanStorage sums[2];
  uint32_t ends[2];
};

struct SlotsPlan {
  uint32_t blocks, block_rows;  // A block has a thread or more for each row.
  bool follows_slots;  // Blocks then have half of `block_rows` on average, and fewer where slots
                       // crowd.
  SharedArray<uint32_t> some_slot;  // For each row.
  SharedArray<uint32_t> cursors;    // For each warp and row.
};

// Where `block`'s rows start. Each block gets an equal share of a measure that is half rows and
// half a sample of the slots, so that neighbouring rows which most slots name do not all fall to
// one. A warp calls it.
JAX_TOPK_DEVICE uint32_t balanced_start(const uint32_t* indices, uint32_t count, uint32_t rows,
                                        const SlotsPlan& plan, uint32_t block) {
  constexpr uint32_t kEach = 8, kSampled = 32 * kEach;
  uint32_t sample[kEach];
#pragma unroll
  for (uint32_t i = 0; i < kEach; ++i) {
    sample[i] = __ldg(indices + ((count / kSampled - 1) | 1) * (32 * i + lane_id()));
  }
  // The blocks have `block_rows` of the measure each, and the sample takes what the rows leave.
  const uint32_t starts = rows + 1, weight = (plan.blocks * plan.block_rows - starts) / kSampled;
  uint32_t start = 0;
#pragma unroll 1
  for (uint32_t step = 1u << (31 - __clz(starts)); step; step /= 2) {
    uint32_t below = 0;
#pragma unroll
    for (const uint32_t row : sample) below += row < start + step - 1;
    const uint32_t measure = start + step - 1 + weight * warp_sum(below);
    if (start + step <= starts && measure < block * plan.block_rows) start += step;
  }
  return start;
}

__global__ void __launch_bounds__(1024) group_slots(SlotsProblem problem, SlotsPlan plan) {
  const uint32_t blocks = plan.blocks, block_rows = plan.block_rows;
  const uint32_t part = blockIdx.x / blocks, chunk = part % problem.chunks;
  const uint32_t count = problem.first_slot(chunk + 1) - problem.first_slot(chunk);
  const int64_t first_slot =
      int64_t{part / problem.chunks} * problem.count + problem.first_slot(chunk);
  const uint32_t* indices = problem.indices + first_slot;
  auto& [sums, ends] = shared<SlotsStorage>();
  // The end of the last row is a start too.
  uint32_t first_row = blockIdx.x % blocks * block_rows;
  uint32_t own_starts = min(block_rows, problem.rows + 1 - first_row);
  if (plan.follows_slots) {
    if (warp_id() < 2) {
      const uint32_t block = blockIdx.x % blocks + warp_id();
      const uint32_t start = balanced_start(indices, count, problem.rows, plan, block);
      if (lane_id() == 0) ends[warp_id()] = start;
    }
    __syncthreads();
    first_row = ends[0], own_starts = ends[1] - first_row;
    if (own_starts == 0) return;
  }
  const uint32_t own_rows = min(own_starts, problem.rows - first_row);
  uint32_t* slots = problem.slots + first_slot;
  const auto record = [&](uint32_t place, uint32_t slot) {
    slots[problem.gives_places ? slot : place] = problem.gives_places ? place : slot;
  };
  uint32_t *some_slot = plan.some_slot.data(), *cursors = plan.cursors.data();
  uint32_t* own_cursors = cursors + warp_id() * block_rows;

  for (uint32_t row = lane_id(); row < block_rows; row += 32) own_cursors[row] = 0;
  __syncwarp();
  uint32_t earlier = 0;
  for_each_slot(indices, count, [&](uint32_t slot, uint32_t row) {
    earlier += row < first_row;
    if (row - first_row >= own_rows) return;
    atomicAdd(own_cursors + (row - first_row), 1u);
    atomicExch(some_slot + (row - first_row), slot);
  });
  earlier = block_prefix_sum(earlier, sums[0]).total;

  // A thread for each row turns the warps' counts into the places where they write.
  const bool has_row = threadIdx.x < own_starts;
  uint32_t size = 0;
  if (has_row) {
#pragma unroll 8
    for (uint32_t warp = 0; warp < warp_count(); ++warp)
      size += cursors[warp * block_rows + threadIdx.x];
  }
  uint32_t place = earlier + block_prefix_sum(size, sums[1]).before;
  if (has_row) problem.starts[part * (problem.rows + int64_t{1}) + first_row + threadIdx.x] = place;
  if (!__syncthreads_or(size > 1)) {  // As after dispatching to experts: no row needs ordering.
    if (size) record(place, some_slot[threadIdx.x]);
    return;
  }
  for (uint32_t warp = 0; has_row && warp < warp_count(); ++warp) {
    const uint32_t count = cursors[warp * block_rows + threadIdx.x];
    cursors[warp * block_rows + threadIdx.x] = place;
    place += count;
  }
  __syncthreads();

  for_each_slot(indices, count, [&](uint32_t slot, uint32_t row) {
    const bool is_own = row - first_row < own_rows;
    if (!__any_sync(kAllLanes, is_own)) return;
    const uint32_t peers = __match_any_sync(kAllLanes, is_own ? row : kNoRow);
    const uint32_t ahead = __popc(peers & ((1u << lane_id()) - 1));
    const uint32_t cursor = is_own ? own_cursors[row - first_row] : 0;
    __syncwarp();
    if (is_own) record(cursor + ahead, slot);
    if (is_own && ahead == 0) own_cursors[row - first_row] = cursor + __popc(peers);
    __syncwarp();
  });
}

}  // namespace

void launch_group_slots(Stream& stream, const SlotsProblem& problem, const DeviceLimits& device) {
  const DispatchTuning tuning = tuning_for(device, kDispatchTuning);
  const int threads =
      problem.chunk_slots() > tuning.max_short_list ? kMaxBlockThreads : tuning.short_list_threads;
  const int max_rows = (device.shared_bytes - sizeof(SlotsStorage) - kVectorBytes) /
                       sizeof(uint32_t) / (1 + threads / 32);
  // One block for each multiprocessor, if their rows fit. The end of the last row is a start too.
  const int64_t parts = problem.lists * problem.chunks, starts = problem.rows + int64_t{1};
  SlotsPlan plan;
  plan.block_rows = clamp<int64_t>(ceil_div<int64_t>(parts * starts, device.multiprocessors), 1,
                                   min(threads, max_rows));
  plan.blocks = ceil_div<int64_t>(starts, plan.block_rows);
  const uint32_t most = min<uint32_t>(tuning.max_rows_to_balance, min(threads, max_rows) / 2);
  plan.follows_slots = problem.chunks == 1 && problem.count >= tuning.min_slots_to_balance &&
                       plan.block_rows >= tuning.min_rows_to_balance && plan.block_rows <= most;
  if (plan.follows_slots) plan.block_rows *= 2;
  LaunchShape shape{static_cast<unsigned>(parts * plan.blocks), threads, sizeof(SlotsStorage)};
  append(plan.some_slot, plan.block_rows, shape.shared_bytes);
  append(plan.cursors, threads / 32 * plan.block_rows, shape.shared_bytes);
  stream.launch(group_slots, shape, problem, plan);
}

}  // namespace jax_topk
