// The host side of the kernels that find where to cut a row, rather than a list of winners: their k
// comes with the data, so it can size nothing.
#pragma once

#include "arch/stream.h"

#include "ops/top_k/plan.cuh"

namespace jax_topk {

struct CutPlan {
  int32_t threads;
  int32_t cluster_blocks;
  int32_t sample_depth;
  uint32_t capacity;  // Candidates that one block can hold.
};

constexpr int kCutScratchBytes = kBlockScratchBytes + 3 * 8 * kDescentBins + 512;

// The share of a row that is listed when only its mass limits the survivors. Nuclei are seldom
// larger, and one that is costs a few more reads.
constexpr int kEntriesPerNucleusCandidate = 14;

// `has_nuclei` asks for room for that share.
CutPlan plan_cut(const TopKShape& shape, const DeviceLimits& device, bool has_nuclei);

inline LaunchShape cut_launch(const TopKShape& shape, const CutPlan& plan) {
  return {dim3(static_cast<unsigned>(shape.rows * plan.cluster_blocks)), plan.threads,
          kCutScratchBytes + 8 * static_cast<int>(plan.capacity), plan.cluster_blocks};
}

// In both problems, `input` gives the rows and their windows. Its k is n, and it has no results.
struct MaskProblem {
  TopKProblem input;
  const int32_t* ks;
  uint8_t* mask;
};

// The first words of a row's settings. Sampling has a NoiseSource after them.
struct Request {
  float temperature;
  int32_t top_k;
  float top_p, min_p;
};

struct NoiseSource {
  uint32_t key[2];
  uint32_t row;  // Among those that share the key.
};

constexpr int kFilterWords = sizeof(Request) / 4;
constexpr int kSampleWords = kFilterWords + sizeof(NoiseSource) / 4;
// One more word, how many rows share the key, asks for jax_high_dynamic_range_gumbel's noise.
constexpr int kWideSampleWords = kSampleWords + 1;

struct LogitsProblem {
  TopKProblem input;
  ElementType type;
  const uint32_t* settings;
  int32_t words;    // Of settings, for each row.
  float* filtered;  // One of these two is null.
  int32_t* tokens;
};

constexpr int kShortMaskMostN = 1024;

void launch_short_mask(Stream& stream, const MaskProblem& problem, const DeviceLimits& device);
void launch_top_k_mask(Stream& stream, const MaskProblem& problem, const DeviceLimits& device);
void launch_logits(Stream& stream, const LogitsProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
