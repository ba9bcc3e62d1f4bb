// How much of the chip falls to one row. The launch plans size their blocks by it.
#pragma once

#include "ops/top_k/plan.cuh"
#include "ops/top_k/tuning.h"

namespace jax_topk {

// With every row resident at once.
inline int64_t threads_per_row(const TopKShape& shape, const DeviceLimits& device) {
  return int64_t{device.multiprocessors} * Tuning::kThreadsPerMultiprocessor / shape.rows;
}

// With the chip still so idle that more lanes cost nothing.
inline int64_t idle_lanes_per_row(const TopKShape& shape, const DeviceLimits& device) {
  return int64_t{device.multiprocessors} * Tuning::kIdleLanesPerMultiprocessor / shape.rows;
}

}  // namespace jax_topk
