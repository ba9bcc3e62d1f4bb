// The launch plan: a pure function from a shape and a device's limits to a kernel and its sizes.
#pragma once

#include <variant>
#include "ops/top_k/top_k.h"
#include "select/grid_sort.cuh"
#include "select/screen.cuh"

namespace jax_topk {

constexpr int kBitonicMaxN = 32768;
constexpr int kResidentLaneEntries = 32;
constexpr int kFilterThreads = 256, kResidentFilterBlocks = 4;

// A sorted list lies in `list_registers` registers of each of `list_lanes` lanes.
struct NetworkPlan {
  int32_t list_registers, list_lanes, row_lanes;
  bool by_vectors;  // It first finds the k best vectors. For 16-bit entries only.
};

constexpr int kLaneMaxK = 4, kLaneMaxVectors = 8;

struct LanePlan {};

struct WholePlan {
  int32_t lane_entries, row_lanes;
};

constexpr int kTournamentMaxN = 256, kTournamentMaxK = 32;

struct TournamentPlan {};

// How many keys a cluster has in a bin: all its blocks, and those before this one.
struct ClusterCount {
  uint32_t all, earlier;
};

// Each round of the search has its own `bins` and, in a cluster, its own `totals`.
struct ResidentPlan : ClusterPlan {
  int32_t digit_bits, rounds;
  SharedArray<uint32_t> bins;
  SharedArray<ClusterCount> totals;
  SharedArray<uint16_t> offsets;  // Of the block's winners.
};

struct BestPlan : ClusterPlan {};

struct BlockPlan : ClusterPlan {
  SamplingPlan sampling;
  SortLayout sort;
};

constexpr uint32_t kTwoStageThreads = 512, kTwoStageGroups = 1024, kTwoStageMaxK = 64;

struct TwoStagePlan : ClusterPlan {
  SortLayout sort;
};

// For 2 to 16 blocks.
TwoStagePlan plan_two_stage(int k, int blocks, int capacity);

constexpr int kRowStateBytes = 64;
constexpr int kMaxSegments = 2048;
constexpr int kSegmentStepBits = 13;  // A block compacts 2^13 entries at a time.

// One row's workspace, in bytes. Without marks it holds the row's state and a list of candidates.
struct WorkspaceLayout {
  int32_t segment_bits;
  int32_t segments;
  int64_t counts_offset;
  int64_t bitmap_offset;
  int64_t items_offset;
  int64_t items;  // Candidates, then the shortlist or splitters; or two buffers for merging.
  uint32_t capacity;
  uint32_t shortlist_capacity;
};

// How the grid path gets from its one read to the result.
enum class Finish {
  kBlock,   // One block selects among the candidates.
  kSlices,  // The grid sorts them.
  kMarks,   // The winners are marked in a bitmap, and read off it by index.
};

struct GridPlan {
  Finish finish;
  int32_t sample_depth;
  int32_t filter_blocks;  // For each row.
  SortLayout sort;
  WorkspaceLayout workspace;
  GridSortPlan slices;
};

using TopKPlan = std::variant<NetworkPlan, LanePlan, WholePlan, TournamentPlan, ScreenedPlan,
                              ResidentPlan, BestPlan, TwoStagePlan, BlockPlan, GridPlan>;

// Empty if `family` has no kernel for the shape, or the workspace is too small.
std::optional<TopKPlan> plan_top_k(const TopKShape& shape, const DeviceLimits& device,
                                   KernelFamily family);

// Empty if the row does not fit.
std::optional<TopKPlan> plan_resident(const TopKShape& shape, const DeviceLimits& device,
                                      int cluster_blocks, int digit_bits);

void launch(Stream& stream, const TopKProblem& problem, const NetworkPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const LanePlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const WholePlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const TournamentPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const ScreenedPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const ResidentPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const BestPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const TwoStagePlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const BlockPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const GridPlan& plan);

}  // namespace jax_topk
