#pragma once

#include "common/top_k_problem.h"
#include "workers.h"

namespace jax_topk {

// False if the workspace is too small for k.
bool cpu_top_k(const TopKProblem& problem, const Workers& workers);

}  // namespace jax_topk
