// Selects from many short rows side by side.
#pragma once

#include "common/mask_problem.h"
#include "common/merge_problem.h"
#include "tuning.h"
#include "workers.h"

namespace jax_topk {

constexpr bool goes_abreast(const TopKShape& shape) {
  return shape.rows >= kLanes && shape.n <= kMaxRowInALane && shape.k <= kMaxKInALane;
}

void select_abreast(const TopKProblem& problem, const Workers& workers);
// No row's k exceeds the input's.
void mask_abreast(const MaskProblem& problem, const Workers& workers);
void merge_abreast(const MergeProblem& problem, const Workers& workers);

}  // namespace jax_topk
