#pragma once

#include "common/top_k_problem.h"
#include "workers.h"

namespace jax_topk {

// False if the workspace is too small for k. With `are_scores`, each entry is read as a Score.
bool cpu_top_k(const TopKProblem& problem, bool are_scores, const Workers& workers);

}  // namespace jax_topk
