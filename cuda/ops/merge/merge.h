// The host side of merge_top_k, and its tuned numbers.
#pragma once

#include "arch/stream.h"
#include "common/merge_problem.h"
#include "select/tuning.h"

namespace jax_topk {

struct MergeTuning : SelectTuning {
  // Comparing all pairs costs each entry n steps, and a block's sort about this many. At most 256.
  int all_pairs_max_n = 128;
};

constexpr TuningRow<MergeTuning> kMergeTuning[] = {{90}};  // Measured on an H100.

void launch_merge(Stream& stream, const MergeProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
