#include "top_k_plan.h"

#include "sampling.h"

namespace jax_topk {
namespace {

// Every tuned number of the plan. benchmarks/sweep.py shows what a change does.
struct Tuning {
  // Resident threads of the sampled kernels, which use 64 registers each.
  static constexpr int kThreadsPerMultiprocessor = 1024;
  // Entries per lane of the network. More means fewer merges across lanes, but fewer warps.
  static constexpr int kNetworkLaneEntries = 128;
  // Row bytes per thread when rows are plenty. More spreads a block's fixed costs further.
  static constexpr int kBytesPerThread = 256;
  static constexpr int kWinnersPerThread = 8;
  // A cluster's block should have this much to read, or joining it costs more than it saves.
  static constexpr int kLeastClusterShareBytes = 32 << 10;
  // Past this much per block, with multiprocessors idle, three launches beat one.
  static constexpr int kMostClusterShareBytes = 512 << 10;
  static constexpr int kMostSampleDepth = 8;
  // What a candidate costs, in sampled entries.
  static constexpr float kCandidateCost = 4;
  static constexpr int kMostWinnersInGridFinish = 4096;
};

int vector_length(const TopKShape& shape) { return kVectorBytes / shape.element_bytes; }

int64_t row_bytes(const TopKShape& shape) { return int64_t{shape.n} * shape.element_bytes; }

int power_of_two_within(int64_t value, int low, int high) {
  return static_cast<int>(clamped<int64_t>(ceil_power_of_two(value), low, high));
}

int sort_bins_for(int winners) { return power_of_two_within(winners, 128, 4096); }

// How many entries pass the cutoff, `deviations` above the usual, at one sample per `spacing`.
float survivors(const TopKShape& shape, float spacing, float deviations) {
  const float expected = shape.k / spacing;
  float rank = expected + sample_margin(expected, kDeviations, vector_length(shape));
  rank += rank_tolerance(static_cast<uint32_t>(rank));
  return (1 + kGroupLoad / 2) * spacing * (rank + deviations * (sqrtf(rank) + 1));
}

float sample_spacing(const TopKShape& shape, int threads, int depth) {
  const Strata strata(shape.n / vector_length(shape), shape.n, shape.k, threads, depth);
  return static_cast<float>(shape.n) / greater(1u, strata.threads * strata.depth) /
         vector_length(shape);
}

int cheapest_sample_depth(const TopKShape& shape, int threads) {
  const auto cost = [&](int depth) {
    const float spacing = sample_spacing(shape, threads, depth);
    return shape.n / spacing + Tuning::kCandidateCost * survivors(shape, spacing, 0);
  };
  int best = 1;
  for (int depth = 2; depth <= Tuning::kMostSampleDepth; ++depth) {
    if (cost(depth) < cost(best)) best = depth;
  }
  return best;
}

std::optional<TopKPlan> plan_bitonic(const TopKShape& shape, const DeviceLimits& device) {
  if (shape.k * 8 <= shape.n && shape.k > 2 && shape.n > 32) {
    if (auto plan = plan_screened(shape)) return plan;
  }
  const int registers = power_of_two_within(shape.k, 4, 16);
  const int list_lanes = power_of_two_within(ceil_div(shape.k, registers), 1, 32);
  const int64_t idle_lanes = int64_t{device.multiprocessors} * 512 / shape.rows;
  const int64_t lanes = greater<int64_t>(
      ceil_div(shape.n, Tuning::kNetworkLaneEntries),
      lesser<int64_t>(idle_lanes, ceil_div(shape.n, greater(registers, vector_length(shape)))));
  return plan_network(shape, registers, power_of_two_within(lanes, list_lanes, 32));
}

std::optional<TopKPlan> plan_sampled(const TopKShape& shape, const DeviceLimits& device) {
  // Clusters cannot use every multiprocessor, and half of them can keep the memory busy.
  const int64_t blocks_to_fill = greater<int64_t>(1, device.multiprocessors / 2 / shape.rows);
  const int64_t shares = greater<int64_t>(1, row_bytes(shape) / Tuning::kLeastClusterShareBytes);
  const int cluster = static_cast<int>(
      floor_power_of_two(lesser<int64_t>(lesser(blocks_to_fill, shares), device.cluster_blocks)));
  const int64_t share_bytes = row_bytes(shape) / cluster;
  if (share_bytes > Tuning::kMostClusterShareBytes && blocks_to_fill >= 2 * cluster) {
    if (auto plan = plan_grid(shape, device)) return plan;
  }

  const int64_t spare_threads = floor_power_of_two(
      int64_t{device.multiprocessors} * Tuning::kThreadsPerMultiprocessor / shape.rows / cluster);
  const int64_t for_reading = greater(
      lesser<int64_t>(share_bytes / Tuning::kBytesPerThread, 256),
      lesser(spare_threads, greater(lesser<int64_t>(share_bytes / 64, 512), share_bytes / 512)));
  const int64_t for_winners = lesser(shape.k / Tuning::kWinnersPerThread, 1024);
  const int threads = power_of_two_within(greater(for_reading, for_winners), 32, 1024);
  for (int more = threads; more <= 1024; more *= 2) {
    if (auto plan = plan_block(shape, device, more, cluster)) return plan;
  }
  return plan_grid(shape, device);
}

bool is_short(const TopKShape& shape) {
  return shape.n <= 1024 || (shape.k <= 16 && shape.n <= 2048);
}

}  // namespace

std::optional<TopKPlan> plan_network(const TopKShape& shape, int list_registers, int row_lanes) {
  if (shape.n > kBitonicMostN || shape.k > list_registers * row_lanes) return std::nullopt;
  return NetworkPlan{list_registers, power_of_two_within(ceil_div(shape.k, list_registers), 1, 32),
                     row_lanes};
}

std::optional<TopKPlan> plan_screened(const TopKShape& shape) {
  if (shape.element_bytes != 4 || shape.n > 32 * kScreenedLaneEntries) return std::nullopt;
  const int row_lanes = power_of_two_within(ceil_div(shape.n, kScreenedLaneEntries), 1, 32);
  if (2 * shape.k > kScreenedListRegisters * row_lanes) return std::nullopt;
  return ScreenedPlan{power_of_two_within(ceil_div(shape.k, kScreenedListRegisters), 1, 32),
                      row_lanes};
}

std::optional<TopKPlan> plan_block(const TopKShape& shape, const DeviceLimits& device, int threads,
                                   int cluster_blocks) {
  const int depth = cheapest_sample_depth(shape, threads);
  const float likely_most = survivors(shape, sample_spacing(shape, threads, depth), 4);
  const float capacity = lesser<float>(likely_most, shape.n);
  if (8 * capacity > device.shared_bytes) return std::nullopt;
  const SharedLayout shared{sort_bins_for(shape.k), round_up(static_cast<uint32_t>(capacity), 32u),
                            shape.k};
  if (shared.bytes() > device.shared_bytes) return std::nullopt;
  return BlockPlan{threads, cluster_blocks, depth, shared};
}

std::optional<TopKPlan> plan_grid(const TopKShape& shape, const DeviceLimits& device) {
  GridPlan plan{};
  const int winners = lesser(shape.k, Tuning::kMostWinnersInGridFinish);
  plan.shared = {sort_bins_for(winners), round_up(winners + 2048u, 32u), winners};
  plan.marks = winners < shape.k || plan.shared.bytes() > device.shared_bytes;
  plan.workspace = workspace_layout(shape, plan.marks);
  if (plan.workspace.words < 2 * int64_t{shape.k} + 32) return std::nullopt;
  plan.sample_depth = Tuning::kMostSampleDepth;
  // A block of 256 threads reads 16 KB at a time, and four blocks are resident.
  const int64_t to_fill = ceil_div<int64_t>(4 * device.multiprocessors, shape.rows);
  const int64_t blocks =
      shape.rows * to_fill % (4 * device.multiprocessors) ? 4 * to_fill : to_fill;
  plan.filter_blocks = static_cast<int>(lesser(blocks, ceil_div<int64_t>(row_bytes(shape), 16384)));
  return plan;
}

std::optional<TopKPlan> plan_top_k(const TopKShape& shape, const DeviceLimits& device,
                                   KernelFamily family) {
  if (family == KernelFamily::kBitonic) return plan_bitonic(shape, device);
  if (family == KernelFamily::kAny && is_short(shape)) {
    if (auto plan = plan_bitonic(shape, device)) return plan;
  }
  return plan_sampled(shape, device);
}

}  // namespace jax_topk
