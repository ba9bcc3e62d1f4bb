#pragma once

#include "common/mask_problem.h"
#include "workers.h"

namespace jax_topk {

void cpu_top_k_mask(const MaskProblem& problem, const Workers& workers);

}  // namespace jax_topk
