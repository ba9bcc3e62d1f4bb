#pragma once

#include "arch/stream.h"

#include "ops/top_k/plan.cuh"

namespace jax_topk {

// Part of the workspace's size, so saved programs hold it.
constexpr uint32_t most_dispatch_chunks(uint32_t experts) { return experts <= 2048 ? 64 : 0; }

// `batches` separate dispatches. Every array starts with that axis.
struct DispatchProblem {
  int64_t batches;
  uint32_t tokens, choices, experts, capacity;
  int64_t row_bytes;
  const void* x;           // [tokens, row_bytes]
  const uint32_t* chosen;  // [tokens, choices]; a negative expert is a large one here.
  void* rows;              // [capacity, row_bytes]
  int32_t* group_sizes;    // [experts]
  int32_t* slots;          // [tokens, choices]
  int32_t* row_experts;    // [capacity]
  int32_t* row_sources;    // [capacity]
  uint32_t* starts;        // [experts + 1], workspace
  uint32_t* places;        // [tokens, choices], workspace
  uint32_t* chunk_starts;  // [most_dispatch_chunks, experts + 1], workspace
};

void launch_dispatch(Stream& stream, const DispatchProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
