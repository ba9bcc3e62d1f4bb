// The host side of merge_top_k, and its tuned numbers.
#pragma once

#include "arch/stream.h"
#include "common/merge_problem.h"
#include "select/tuning.h"

namespace jax_topk {

struct MergeTuning : SelectTuning {
  // A network's cost for each entry grows with n, and a block's sort's does not. At most 512.
  int network_max_n = 256;
  // But one with many registers is long, and takes microseconds even on an idle chip.
  int min_idle_lanes_for_a_block = 16;
  // So few winners are picked one by one. Each takes a look through up to so many items.
  int max_rounds = 4, max_items_for_rounds = 16;
  // A block takes a third of the grid's work. So with a row for every so many multiprocessors, it
  // sorts whatever it can hold.
  int multiprocessors_per_block_row = 4;
};

constexpr TuningRow<MergeTuning> kMergeTuning[] = {{90}};  // Measured on an H100.

void launch_merge(Stream& stream, const MergeProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
