#include "ops/top_k/plan.cuh"

#include "ops/top_k/tuning.h"
#include "select/strata.h"
#include "select/tuning.h"

namespace jax_topk {
namespace {

int sort_bins_for(int winners) { return power_of_two_within(winners, 128, 4096); }

// How many entries pass the cutoff, `deviations` above the usual, at one sample per `spacing`.
float survivors(const TopKShape& shape, float spacing, float deviations) {
  const float expected = shape.k / spacing;
  float rank = expected + sample_margin(expected, kDeviations, shape.vector_length());
  rank += rank_tolerance(static_cast<uint32_t>(rank));
  return (1 + kGroupLoad / 2) * spacing * (rank + deviations * (sqrtf(rank) + 1));
}

float sample_spacing(const TopKShape& shape, int threads, int depth) {
  const Strata strata(shape.n / shape.vector_length(), shape.n, shape.k, threads, depth);
  return static_cast<float>(shape.n) / greater(1u, strata.threads * strata.depth) /
         shape.vector_length();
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

std::optional<TopKPlan> choose_screened(const TopKShape& shape, const DeviceLimits& device) {
  if (shape.n < Tuning::kScreenedLeastN || shape.k > Tuning::kScreenedMostK) return std::nullopt;
  return plan_screened(shape, device);
}

std::optional<TopKPlan> choose_network(const TopKShape& shape, const DeviceLimits& device) {
  const int64_t idle_lanes = lesser<int64_t>(idle_lanes_per_row(shape, device), 32);
  const int entries = ceil_div<int64_t>(shape.n, greater<int64_t>(idle_lanes, 1));
  const int registers = power_of_two_within(lesser(shape.k, entries), 4, 16);
  const int64_t lanes = greater<int64_t>(
      ceil_div(shape.n, Tuning::kNetworkLaneEntries),
      lesser<int64_t>(idle_lanes, ceil_div(shape.n, greater(registers, shape.vector_length()))));
  return plan_network(
      shape, registers,
      power_of_two_within(greater<int64_t>(lanes, ceil_div(shape.k, registers)), 1, 32));
}

bool suits_network(const TopKShape& shape, const DeviceLimits& device) {
  if (shape.n <= Tuning::kNetworkMostN) {
    return shape.sorted || shape.k <= Tuning::kNetworkMostKByIndex;
  }
  const bool is_busy = idle_lanes_per_row(shape, device) < 32;
  if (shape.sorted && shape.n <= int64_t{Tuning::kNetworkEntriesPerWinner} * shape.k) {
    // One warp's network of 64-bit words is slower than a block, though it is less work.
    const int most_n = Tuning::kNetworkMostN * (is_busy || shape.element_bytes == 2 ? 4 : 2);
    if (shape.n <= most_n) return true;
  }
  return shape.element_bytes == 2 && shape.k <= Tuning::kNetworkMostKOf16Bits &&
         shape.n <= Tuning::kNetworkMostNOf16Bits / (is_busy && shape.k <= 16 ? 1 : 4);
}

std::optional<TopKPlan> choose_resident(const TopKShape& shape, const DeviceLimits& device) {
  const int64_t per_multiprocessor = shape.rows * shape.n / device.multiprocessors;
  const bool is_small = per_multiprocessor <= Tuning::kResidentEntriesPerMultiprocessor;
  const bool is_short = shape.n <= (shape.element_bytes == 2 ? Tuning::kResidentMostNOf16Bits
                                                             : Tuning::kResidentMostN);
  // In a single wave of blocks, no read is there to hide a filter's finish.
  const bool is_one_wave =
      per_multiprocessor <= Tuning::kThreadsPerMultiprocessor * kResidentLaneEntries;
  const int entries_per_winner = Tuning::kResidentEntriesPerWinner * (is_one_wave ? 2 : 1);
  if (!is_small && !is_short && shape.n / entries_per_winner >= shape.k) return std::nullopt;
  // A cluster's rounds are slower, so it is for rows that need it, or that leave the chip idle.
  const bool is_alone = shape.n <= (is_small ? 2 : 4) * Tuning::kResidentClusterShare;
  const int64_t shares = is_alone ? 1 : ceil_div<int64_t>(shape.n, Tuning::kResidentClusterShare);
  int cluster = power_of_two_within(shares, 1, floor_power_of_two(device.cluster_blocks));
  if (is_small && cluster > 2 && shape.rows * cluster > device.multiprocessors) cluster /= 2;
  const bool is_wide = shape.element_bytes == 4 && shape.n > Tuning::kMostNOfNarrowDigits;
  return plan_resident(shape, device, cluster,
                       is_wide ? Tuning::kWideDigitBits : Tuning::kNarrowDigitBits);
}

int choose_threads(const TopKShape& shape, const DeviceLimits& device, int cluster) {
  const int64_t share = shape.row_bytes() / cluster;
  const int64_t spare = threads_per_row(shape, device) / cluster;
  int64_t for_reading =
      lesser<int64_t>(share / Tuning::kBytesPerThread, Tuning::kMostThreadsWhenBusy);
  // All blocks can run at once, and none should be left to run alone.
  if (spare >= Tuning::kLeastIdleThreads) {
    const int64_t useful =
        greater(clamped<int64_t>(share / Tuning::kLeastBytesPerThread, Tuning::kLeastIdleThreads,
                                 Tuning::kUsualIdleThreads),
                share / Tuning::kBytesPerThreadOfLargestBlock);
    for_reading = lesser(floor_power_of_two(spare), useful);
  }
  // Many winners take much shared memory, which leaves room for few blocks. More threads make up
  // for that if each still has enough to read: twice as much if they need not sort, and a ragged
  // row is taken to be half full.
  const bool doubles = share / (shape.ragged || !shape.sorted ? 2 : 1) >=
                           int64_t{Tuning::kBytesPerWinnerToDouble} * shape.k ||
                       spare >= Tuning::kUsualIdleThreads;
  const int64_t for_winners = shape.k / Tuning::kWinnersPerThread * (doubles ? 2 : 1);
  const int64_t for_latency =
      spare >= Tuning::kUsualIdleThreads ? lesser(shape.k / 2, Tuning::kUsualIdleThreads) : 0;
  return power_of_two_within(greater(for_reading, greater(for_winners, for_latency)), 32, 1024);
}

std::optional<TopKPlan> choose_sampled(const TopKShape& shape, const DeviceLimits& device) {
  // Large clusters cannot use every multiprocessor, and half of them can keep the memory busy.
  const int64_t to_fill = greater<int64_t>(1, device.multiprocessors / shape.rows);
  const int64_t blocks = to_fill >= 4 ? to_fill / 2 : to_fill;
  const int64_t shares = shape.row_bytes() / Tuning::kLeastClusterShareBytes;
  const bool pays = shares >= 4 && shape.n >= Tuning::kClusterEntriesPerWinner * int64_t{shape.k};
  const int cluster =
      pays ? floor_power_of_two(lesser<int64_t>(lesser(blocks, shares), device.cluster_blocks)) : 1;
  if (shape.row_bytes() / cluster > Tuning::kMostClusterShareBytes && to_fill >= 4 * cluster) {
    if (auto plan = plan_grid(shape, device)) return plan;
  }
  if (shape.k == 1) return BestPlan{choose_threads(shape, device, cluster), cluster};
  for (int threads = choose_threads(shape, device, cluster); threads <= 1024; threads *= 2) {
    if (auto plan = plan_block(shape, device, threads, cluster)) return plan;
  }
  return plan_grid(shape, device);
}

}  // namespace

std::optional<TopKPlan> plan_network(const TopKShape& shape, int list_registers, int row_lanes) {
  if (shape.n > kBitonicMostN || shape.k > list_registers * row_lanes) return std::nullopt;
  return NetworkPlan{list_registers, power_of_two_within(ceil_div(shape.k, list_registers), 1, 32),
                     row_lanes};
}

std::optional<TopKPlan> plan_screened(const TopKShape& shape, int lane_entries) {
  if (shape.element_bytes != 4 || shape.n > 32 * lane_entries) return std::nullopt;
  const int row_lanes = power_of_two_within(ceil_div(shape.n, lane_entries), 1, 32);
  const int lane_groups = lane_entries / kScreenedGroupSize;
  if (2 * shape.k > lane_groups * row_lanes) return std::nullopt;
  return ScreenedPlan{lane_entries, power_of_two_within(ceil_div(shape.k, lane_groups), 1, 32),
                      row_lanes};
}

std::optional<TopKPlan> plan_screened(const TopKShape& shape, const DeviceLimits& device) {
  const int64_t lanes =
      clamped<int64_t>(greater<int64_t>(idle_lanes_per_row(shape, device), shape.k / 2), 8, 32);
  return plan_screened(shape, power_of_two_within(ceil_div<int64_t>(shape.n, lanes), 8, 32));
}

std::optional<TopKPlan> plan_resident(const TopKShape& shape, const DeviceLimits& device,
                                      int cluster_blocks, int digit_bits) {
  const int64_t threads =
      round_up<int64_t>(ceil_div<int64_t>(shape.n, cluster_blocks * kResidentLaneEntries), 32);
  if (shape.sorted || threads > 1024) return std::nullopt;
  const int round_words = round_bin_words(digit_bits) + (cluster_blocks > 1 ? kTeamTotalWords : 0);
  const int bin_words = ceil_div(8 * shape.element_bytes, digit_bits) * round_words;
  const int offsets = lesser<int>(shape.k, threads * kResidentLaneEntries);
  const int shared_bytes = kBlockScratchBytes + 4 * bin_words + 2 * offsets;
  if (shared_bytes > device.shared_bytes) return std::nullopt;
  return ResidentPlan{
      static_cast<int>(threads), cluster_blocks, digit_bits, round_words, bin_words, shared_bytes};
}

std::optional<TopKPlan> plan_block(const TopKShape& shape, const DeviceLimits& device, int threads,
                                   int cluster_blocks) {
  const int depth = cheapest_sample_depth(shape, threads);
  const float likely_most = survivors(shape, sample_spacing(shape, threads, depth), 4);
  const float capacity = lesser<float>(likely_most, shape.n);
  if (8 * capacity > device.shared_bytes) return std::nullopt;
  // Up to four for each thread come free, and spread candidates that span many powers of two.
  const int bins = sort_bins_for(greater<int>(shape.k, lesser<float>(4 * threads, capacity / 2)));
  SharedLayout shared{bins, round_up(static_cast<uint32_t>(capacity), 32u), shape.k};
  if (shared.bytes() > device.shared_bytes) shared.sort_bins = sort_bins_for(shape.k);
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
  plan.filter_blocks =
      static_cast<int>(lesser(blocks, ceil_div<int64_t>(shape.row_bytes(), 16384)));
  return plan;
}

std::optional<TopKPlan> plan_top_k(const TopKShape& shape, const DeviceLimits& device,
                                   KernelFamily family) {
  if (family == KernelFamily::kSampled) return choose_sampled(shape, device);
  if (auto plan = choose_screened(shape, device)) return plan;
  if (family == KernelFamily::kBitonic) return choose_network(shape, device);
  if (suits_network(shape, device)) {
    if (auto plan = choose_network(shape, device)) return plan;
  }
  if (auto plan = choose_resident(shape, device); plan && shape.k > 1) return plan;
  return choose_sampled(shape, device);
}

}  // namespace jax_topk
