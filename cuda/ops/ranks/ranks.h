#pragma once

#include "arch/stream.h"

#include "common/keys.h"

namespace jax_topk {

// `x` is [outer, ranks, inner], and the results are [outer, inner].
struct RanksProblem {
  int64_t outer;
  int64_t inner;
  int32_t ranks;
  ElementType type;
  const void* x;
  void* values;  // Pairs of float32 value and rank, if `winners` is null.
  int32_t* winners;
};

void launch_max_over_ranks(Stream& stream, const RanksProblem& problem, int multiprocessors);

}  // namespace jax_topk
