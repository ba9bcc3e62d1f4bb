// What the kernels of log_probs share.
#pragma once

#include "ops/logits/survivors.cuh"

namespace jax_topk {

// For a row that keeps more than its best entry.
struct LogProbOf {
  float best, temperature;
  float total;  // The survivors' mass, as a multiple of the best entry's.

  JAX_TOPK_DEVICE float operator()(float logit) const {
    if (!(__fdiv_rn(logit, temperature) > -INFINITY)) return -INFINITY;
    return 2 * __fdiv_rn(0.5f * logit - 0.5f * best, temperature) - logf(total);
  }
};

JAX_TOPK_DEVICE void write_top(const LogProbsProblem& problem, int64_t row, uint32_t place,
                               float log_prob, int32_t token) {
  problem.top[row * problem.num_top + place] = log_prob;
  problem.top_tokens[row * problem.num_top + place] = log_prob > -INFINITY ? token : -1;
}

}  // namespace jax_topk
