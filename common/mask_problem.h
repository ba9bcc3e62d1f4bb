// One call of top_k_mask, as every kernel sees it.
#pragma once

#include "common/top_k_problem.h"

namespace jax_topk {

// `input` gives the rows and their windows. It has no results, and its k is only a bound.
struct MaskProblem {
  TopKProblem input;
  const int32_t* ks;
  uint8_t* mask;
  bool shares_k = false;

  JAX_TOPK_HOST_DEVICE int32_t k(int64_t row) const { return ks[shares_k ? 0 : row]; }
};

}  // namespace jax_topk
