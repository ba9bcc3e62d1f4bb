// The host side of top_k_mask, and its tuned numbers.
#pragma once

#include "arch/stream.h"
#include "common/mask_problem.h"
#include "select/tuning.h"

namespace jax_topk {

struct MaskTuning : CandidatesTuning {
  // A lane holds 8 entries of a row up to this long, and otherwise 32. Fewer lanes share fewer
  // counts, but each then has more to count. A warp holds at most 256 that way.
  int thin_lanes_max_n = 32, idle_thin_lanes_max_n = 256;
};

constexpr TuningRow<MaskTuning> kMaskTuning[] = {{90}};  // Measured on an H100.

void launch_top_k_mask(Stream& stream, MaskProblem problem, const DeviceLimits& device);

}  // namespace jax_topk
