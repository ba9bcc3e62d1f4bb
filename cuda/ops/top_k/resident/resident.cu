// Top-k by index, of rows that fit the registers of a block or of a cluster.
//
// With the whole row at hand there is no sample, and the winners are found where they lie, so
// nothing has to be sorted. It wins where k is a large part of n, or where latency is all.
#include "ops/top_k/resident/threshold.cuh"

namespace jax_topk {
namespace {

constexpr int kWarpEntries = 32 * kResidentLaneEntries;
static_assert(kResidentLaneEntries == 32, "a lane's entries are one word of bits");

// Lanes load a vector each in turn. This gives each the bits of 32 neighbouring entries instead.
template <int kLength>
JAX_TOPK_DEVICE uint32_t in_row_order(uint32_t bits) {
  constexpr int kVectors = 32 / kLength;
#pragma unroll
  for (int step = 1; step < kVectors; step *= 2) {
    const int width = step * kLength;
    const uint32_t low = ~0u / ((1u << width) + 1);  // Every other field of that width.
    const uint32_t other = __shfl_xor_sync(kAllLanes, bits, step);
    bits = lane_id() & step ? (bits & ~low) | (other >> width & low)
                            : (bits & low) | (other << width & ~low);
  }
  return __shfl_sync(kAllLanes, bits, lane_id() % kLength * kVectors + lane_id() / kLength);
}

// A bit for each winner among this thread's 32 neighbouring entries.
template <typename Bits>
JAX_TOPK_DEVICE uint32_t mark_winners(const LaneKeys<Bits, kResidentLaneEntries>& lane,
                                      bool has_keys, const Threshold& threshold) {
  constexpr int kLength = Vector<Bits>::kLength;
  const uint32_t reached = has_keys ? in_row_order<kLength>(lane.up_to(threshold.last)) : 0;
  if (!threshold.splits_ties()) return reached;
  const uint32_t sure = has_keys ? in_row_order<kLength>(lane.under(threshold.first)) : 0;
  uint32_t late = reached & ~sure;
  const uint32_t earlier =
      threshold.earlier_ties +
      block_prefix_sum(__popc(late), shared<ResidentStorage>().scans[0]).before;
  if (earlier + __popc(late) <= threshold.ties_wanted) return reached;
  for (uint32_t taken = earlier; taken < threshold.ties_wanted; ++taken) late &= late - 1;
  return reached & ~late;
}

template <typename Bits>
__global__ void __launch_bounds__(1024) resident_top_k(TopKProblem problem, ResidentPlan plan) {
  Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const int64_t row = cluster.row();
  const Window window = problem.window(row);
  const uint32_t winners = min(problem.k, window.length);
  const int block_entries = blockDim.x * kResidentLaneEntries;
  const int block_first = cluster.block * block_entries;
  if (window.length <= block_entries) {
    if (!cluster.is_leader()) return;
    cluster.blocks = 1;
  }
  const Bits* entries = problem.entries<Bits>(row, window) + block_first;
  const int warp_first = warp_id() * kWarpEntries;
  const int warp_length = min(kWarpEntries, window.length - block_first - warp_first);
  const bool has_keys = warp_length > 0;
  LaneKeys<Bits, kResidentLaneEntries> lane;
  if (has_keys) lane.load(entries + warp_first, warp_length, problem.codec, lane_id(), 32);

  clear(plan.bins.data(), plan.rounds * round_bins(plan.digit_bits));
  if (cluster.blocks > 1) clear(plan.totals.data(), plan.rounds * kRoundTotals);
  if (cluster.is_leader()) problem.pad<Bits>(row, winners + threadIdx.x, blockDim.x);
  if (winners == 0) return;
  __syncthreads();
  const Threshold threshold = find_threshold(lane, has_keys, winners, plan, cluster);
  cluster.start_leaving();
  uint32_t marks = mark_winners(lane, has_keys, threshold);

  // Offsets pass through shared memory, so that the result is written in whole runs.
  uint16_t* offsets = plan.offsets.data();
  const PrefixSum slots = block_prefix_sum(__popc(marks), shared<ResidentStorage>().scans[1]);
#pragma unroll 1
  for (uint16_t* slot = offsets + slots.before; marks; ++slot) {
    *slot = 32 * threadIdx.x + pop_lowest_bit(marks);
  }
  __syncthreads();
  const int64_t first_slot =
      row * problem.k + threshold.earlier_sure + min(threshold.earlier_ties, threshold.ties_wanted);
  gather_entries(entries, offsets, slots.total, [&](uint32_t slot, uint32_t bits, uint32_t offset) {
    problem.write<Bits>(first_slot + slot, bits, window.begin + block_first + offset);
  });
  cluster.finish_leaving();
}

}  // namespace

std::optional<TopKPlan> plan_resident(const TopKShape& shape, const DeviceLimits& device,
                                      int cluster_blocks, int digit_bits) {
  const int warps = ceil_div<int64_t>(shape.n, cluster_blocks * kWarpEntries);
  if (warps > kMaxBlockThreads / 32) return std::nullopt;
  const int rounds = ceil_div(8 * shape.element_bytes, digit_bits);
  ResidentPlan plan{{32 * warps, cluster_blocks, sizeof(ResidentStorage)}, digit_bits, rounds};
  append(plan.bins, rounds * round_bins(digit_bits), plan.shared_bytes);
  append(plan.totals, cluster_blocks > 1 ? rounds * kRoundTotals : 0, plan.shared_bytes);
  append(plan.offsets, min(shape.k, warps * kWarpEntries), plan.shared_bytes);
  if (plan.shared_bytes > device.shared_bytes) return std::nullopt;
  return plan;
}

void launch(Stream& stream, const TopKProblem& problem, const ResidentPlan& plan) {
  with_element_bits(problem.element_bytes, [&](auto bits) {
    stream.launch(resident_top_k<decltype(bits)>, plan.launch(problem.rows), problem, plan);
  });
}

}  // namespace jax_topk
