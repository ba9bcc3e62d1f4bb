// The host side of max_over_ranks, and its tuned numbers.
#pragma once

#include "arch/device_limits.h"
#include "arch/stream.h"
#include "common/ranks_problem.h"

namespace jax_topk {

struct RanksTuning {
  // Up to here the time goes in fetching the code, and the kernel without vectors has less.
  int max_entries_one_by_one = 4096;
  // Ranks are cut into slices until there are this many threads. More hides latency, and merges
  // more.
  int threads_per_multiprocessor = 1024;
};

constexpr TuningRow<RanksTuning> kRanksTuning[] = {{90}};  // Measured on an H100.

void launch_max_over_ranks(Stream& stream, const RanksProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
