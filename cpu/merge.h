#pragma once

#include "common/merge_problem.h"
#include "workers.h"

namespace jax_topk {

void cpu_merge(const MergeProblem& problem, const Workers& workers);

}  // namespace jax_topk
