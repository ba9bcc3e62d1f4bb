// The host side of top_k_mask, and its tuned numbers.
#pragma once

#include "arch/stream.h"
#include "common/top_k_problem.h"
#include "select/tuning.h"

namespace jax_topk {

struct MaskTuning : CandidatesTuning {
  // A lane holds 8 entries of a row up to this long, and otherwise 32. Fewer lanes share fewer
  // counts, but each then has more to count. A warp holds at most 256 that way.
  int thin_lanes_max_n = 32, idle_thin_lanes_max_n = 256;
};

constexpr TuningRow<MaskTuning> kMaskTuning[] = {{90}};  // Measured on an H100.

// `input` gives the rows and their windows. Its k is n, and it has no results.
struct MaskProblem {
  TopKProblem input;
  const int32_t* ks;
  uint8_t* mask;
  bool shares_k = false;

  JAX_TOPK_HOST_DEVICE int32_t k(int64_t row) const { return ks[shares_k ? 0 : row]; }
};

void launch_top_k_mask(Stream& stream, MaskProblem problem, const DeviceLimits& device);

}  // namespace jax_topk
