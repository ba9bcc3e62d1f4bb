#pragma once

#include <cstddef>

#include "workers.h"

namespace jax_topk {

// Every array has a first axis of `batches`. The others are as in `jax_topk.Dispatch`.
struct CpuDispatchProblem {
  int64_t batches, tokens, choices, experts, capacity, row_bytes;
  const std::byte* x;
  const int32_t* chosen;
  std::byte* rows;
  int32_t *group_sizes, *slots, *row_experts, *row_sources;
  int32_t* next_rows;  // Scratch: one for each expert.
};

void cpu_dispatch(const CpuDispatchProblem& problem, const Workers& workers);

}  // namespace jax_topk
