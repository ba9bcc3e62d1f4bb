// How the long-row kernels divide shared memory and workspace. Offsets are in bytes.
#pragma once

#include "common/top_k_problem.h"

namespace jax_topk {

constexpr int kDescentBins = 256;
constexpr int kMostClusterBlocks = 16;
// A bucket is ordered by comparing all its pairs; past this size a sorting network is cheaper.
constexpr int kLargestBucket = 256;
constexpr int kBucketOverrun = 3;
constexpr int kBlockScratchBytes = 2048;

constexpr int kMostResidentRounds = 4;
constexpr int kTeamTotalWords = 192;  // Where a cluster's block sums the others' counts in a round.

// A spare bin follows the real ones, for whatever takes no part.
JAX_TOPK_SHARED int round_bin_words(int digit_bits) { return (1 << digit_bits) + 4; }

struct SharedLayout {
  int32_t sort_bins;  // A power of two, at least 128.
  uint32_t capacity;  // Candidates that the block can hold.
  int32_t winners;    // How many of them it puts in order.

  JAX_TOPK_SHARED int32_t bins_offset() const { return kBlockScratchBytes; }
  JAX_TOPK_SHARED int32_t candidates_offset() const { return bins_offset() + 4 * (sort_bins + 4); }
  JAX_TOPK_SHARED int32_t buckets_offset() const { return candidates_offset() + 8 * capacity; }
  int32_t bytes() const {
    return buckets_offset() +
           8 * (lesser<int32_t>(capacity, winners + kLargestBucket) + kBucketOverrun);
  }
};

constexpr int kRowStateBytes = 64;
constexpr int kMostSegments = 2048;
constexpr int kSegmentStepBits = 13;  // A block compacts 2^13 entries at a time.

// One row's workspace. Without `marks` it holds the row's state and a list of candidates.
struct WorkspaceLayout {
  int32_t segment_bits;
  int32_t segments;
  int64_t counts_offset;
  int64_t bitmap_offset;
  int64_t words_offset;
  int64_t words;  // Candidates, then the shortlist; afterwards, two buffers for merging.
  uint32_t capacity;
  uint32_t shortlist_capacity;
};

inline WorkspaceLayout workspace_layout(const TopKShape& shape, bool marks) {
  WorkspaceLayout layout{};
  layout.words_offset = kRowStateBytes;
  if (marks) {
    // A row starts up to 7 entries into its first vector, and a warp marks 1024 entries at once.
    const int64_t positions = round_up<int64_t>(shape.n + int64_t{7}, 1024);
    layout.segment_bits = kSegmentStepBits;
    while (positions > int64_t{kMostSegments} << layout.segment_bits) ++layout.segment_bits;
    layout.segments = static_cast<int32_t>(ceil_div(positions, int64_t{1} << layout.segment_bits));
    layout.counts_offset = kRowStateBytes + 4 * kDescentBins;
    layout.bitmap_offset = layout.counts_offset + round_up(4 * layout.segments, 16);
    layout.words_offset = layout.bitmap_offset + positions / 8;
  }
  layout.words = greater<int64_t>(0, shape.workspace_bytes - layout.words_offset) / 8;
  const int64_t usable = lesser<int64_t>(layout.words, INT32_MAX);
  layout.shortlist_capacity = marks ? static_cast<uint32_t>(usable / 8) : 0;
  layout.capacity = static_cast<uint32_t>(usable) - layout.shortlist_capacity;
  return layout;
}

}  // namespace jax_topk
