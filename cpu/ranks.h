#pragma once

#include "common/ranks_problem.h"
#include "workers.h"

namespace jax_topk {

// The results must not be stacked.
void cpu_max_over_ranks(const RanksProblem& problem, const Workers& workers);

}  // namespace jax_topk
