// The tuned numbers of this folder's algorithms, as measured on an H100. Each operation's table
// starts from `SelectTuning`. The constants are compiled into the kernels, for every GPU.
#pragma once

#include "arch/device_limits.h"

namespace jax_topk {

// Vectors that a lane loads at once. More hides more latency, and takes more registers.
constexpr uint32_t kTileDepth = 4;
// The share of sampled groups that should hold a winner. Fewer wastes groups; more hides winners
// behind each other, which lets more entries through the cutoff.
constexpr float kGroupLoad = 0.15f;
// A cutoff's margin. More keeps more candidates; at this, one row in 10^4 has too few or too many.
constexpr float kDeviations = 3.5f;
// A cutoff may keep one more group in this many, which often saves a round of radix select.
constexpr uint32_t kRankTolerance = 16;
// The grid path has no second attempt. With this margin it misses once in 10^4 rows of the worst
// data, whose vectors' entries are all alike.
constexpr float kGridDeviations = 4;
// After a sample has misled, each further attempt costs a read, and giving up about four. A larger
// correction recovers sooner from far too few candidates, and overshoots more often.
constexpr int kSampleAttempts = 3;
constexpr float kMaxRankCorrection = 4;
// A bucket is ordered by comparing all its pairs; past this size a sorting network is cheaper.
constexpr int kMaxBucketItems = 256;
// Fewer items than this are ordered sooner than the gaps between their keys are found.
constexpr uint32_t kMinItemsOverGaps = 256;
// Blocks of a cluster that order the winners take this many each. All of them fetch every
// candidate.
constexpr uint32_t kWinnersPerBlock = 256;
// To write this many by index, sorting and then comparing all pairs beats radix select and a sort.
constexpr uint32_t kMaxWinnersToCount = 64;
// Entries for each thread that are quicker to list whole than to sample.
constexpr uint32_t kUnsampledPerThread = 8;
// Candidates for each thread that are quicker to copy to every block than to count across them.
constexpr uint32_t kGatheredPerThread = 4;
// A list is not begun if its winners would fill more quarters of it: it would likely overflow.
constexpr uint32_t kListQuarters = 3;
// A band is estimated from one entry in this many at most. With a margin past this share of the
// weight, it would be too wide to be worth a read.
constexpr uint32_t kEntriesPerBandSample = 8;
constexpr float kMaxBandMargin = 0.15f;
// It samples runs of vectors, since memory is fetched 64 bytes at a time.
constexpr uint32_t kBandRunVectors = 4;
// The items that a block sorts at once, as a part of a longer list. Workspace limits the least.
constexpr int kMinSortTile = 2048, kMaxSortTile = 8192;

struct SamplingPlan {
  int32_t depth;        // Vectors that a thread samples, at most.
  int32_t tiles_ahead;  // That a warp prefetches meanwhile.
};

struct SelectTuning {
  // Resident threads of the long-row kernels, which use 64 registers each.
  int threads_per_multiprocessor = 1024;
  // With no more lanes than this at work, latency counts, and rows are spread as thin as they go.
  int idle_lanes_per_multiprocessor = 256;
  // Lanes on a screened row. Fewer merge less, but each has more candidates to rank.
  int min_screen_lanes = 8, screen_winners_per_lane = 2;
  // Row bytes per thread when rows are plenty. More spreads a block's fixed costs further.
  int bytes_per_thread = 256;
  // A block's size with threads to spare. More have a slower barrier.
  int idle_threads = 512;
  // With less to read, a block's joining a cluster costs more than it saves.
  int min_share_bytes = 16 << 10;
  // With more for each block, a row needs more threads than a usual cluster has.
  int max_share_bytes = 512 << 10;
  // Vectors that a thread samples. More keeps fewer candidates, and delays the read.
  int max_sample_depth = 8;
  // With every row resident at once, nothing else reads while they all sample. So the chip then
  // prefetches this much for each multiprocessor. More would hold up the tiles that come first.
  int prefetched_bytes = 96 << 10;
  // More bins make smaller buckets, and take longer to scan. It must be a power of two.
  int max_sort_bins = 4096;
  // For a grid's sort. With fewer samples, slices overflow more often, but tiles can be smaller.
  int sorted_items_per_thread = 4, samples_per_slice = 6;

  // With every row resident at once.
  int64_t threads_per_row(int64_t rows, const DeviceLimits& device) const {
    return int64_t{device.multiprocessors} * threads_per_multiprocessor / rows;
  }
  int tiles_ahead(int64_t rows, int row_threads, const DeviceLimits& device) const {
    if (row_threads > threads_per_row(rows, device)) return 0;
    const int64_t tile_bytes = rows * row_threads * kTileDepth * kVectorBytes;
    return min<int64_t>(int64_t{device.multiprocessors} * prefetched_bytes / tile_bytes, 32);
  }
  // With the chip still so idle that more lanes cost nothing.
  int64_t idle_lanes_per_row(int64_t rows, const DeviceLimits& device) const {
    return int64_t{device.multiprocessors} * idle_lanes_per_multiprocessor / rows;
  }
};

// For the kernels whose k comes with the data.
struct CandidatesTuning : SelectTuning {
  // More would leave too little L1 for loads in flight.
  int candidates_per_thread = 16;
  // With threads to spare. Fewer shortens every pass, and lengthens every barrier.
  int min_entries_per_thread = 8;
  // Every block of a cluster reads every other's bins, so more blocks must each have much to read.
  int usual_cluster_blocks = 8, large_share_bytes = 64 << 10;
  // Fewer keeps fewer candidates, and delays the read.
  int entries_per_sample = 32;
};

}  // namespace jax_topk
