// The launch plan: a pure function from a shape and a device's limits to a kernel and its sizes.
#pragma once

#include <optional>
#include <variant>

#include "ops/top_k/sampled/workspace_layout.cuh"

namespace jax_topk {

struct DeviceLimits {
  int32_t multiprocessors;
  int32_t shared_bytes;    // The most that one block can ask for.
  int32_t cluster_blocks;  // 1 where there are no clusters.
};

// The values are part of the FFI signature.
enum class KernelFamily : int32_t { kAny = 0, kBitonic = 1, kSampled = 2 };

constexpr int kBitonicMostN = 32768;
constexpr int kBitonicThreads = 128;
constexpr int kScreenedGroupSize = 4;
constexpr int kResidentLaneEntries = 32;

// A sorted list lies in `list_registers` registers of each of `list_lanes` lanes.
struct NetworkPlan {
  int32_t list_registers;
  int32_t list_lanes;
  int32_t row_lanes;
};

struct ScreenedPlan {
  int32_t lane_entries;
  int32_t list_lanes;
  int32_t row_lanes;
};

struct ResidentPlan {
  int32_t threads;
  int32_t cluster_blocks;
  int32_t digit_bits;
  int32_t round_words;
  int32_t bin_words;  // For all rounds.
  int32_t shared_bytes;
};

struct BestPlan {
  int32_t threads;
  int32_t cluster_blocks;
};

struct BlockPlan {
  int32_t threads;
  int32_t cluster_blocks;
  int32_t sample_depth;
  SharedLayout shared;
};

struct GridPlan {
  bool marks;  // The winners are too many for one block, and are marked in a bitmap.
  int32_t sample_depth;
  int32_t filter_blocks;  // For each row.
  SharedLayout shared;
  WorkspaceLayout workspace;
};

using TopKPlan =
    std::variant<NetworkPlan, ScreenedPlan, ResidentPlan, BestPlan, BlockPlan, GridPlan>;

// Empty if `family` has no kernel for the shape, or the workspace is too small.
std::optional<TopKPlan> plan_top_k(const TopKShape& shape, const DeviceLimits& device,
                                   KernelFamily family);

// The plans that `plan_top_k` chooses among, each empty where it cannot run.
std::optional<TopKPlan> plan_network(const TopKShape& shape, int list_registers, int row_lanes);
std::optional<TopKPlan> plan_screened(const TopKShape& shape, int lane_entries);
std::optional<TopKPlan> plan_screened(const TopKShape& shape, const DeviceLimits& device);
std::optional<TopKPlan> plan_resident(const TopKShape& shape, const DeviceLimits& device,
                                      int cluster_blocks, int digit_bits);
std::optional<TopKPlan> plan_block(const TopKShape& shape, const DeviceLimits& device, int threads,
                                   int cluster_blocks);
std::optional<TopKPlan> plan_grid(const TopKShape& shape, const DeviceLimits& device);

}  // namespace jax_topk
