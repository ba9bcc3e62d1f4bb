#pragma once

#include "logits.h"
#include "workers.h"

namespace jax_topk {

// What log_probs with neither top-k nor top-p needs of whole rows. NaN counts as -inf, and every
// array but the input has one value for each row.
struct SummariseProblem {
  Logits input;
  const float* temperatures;
  const float* min_ps;
  const int32_t* tokens;
  float* best;
  int32_t* best_tokens;
  float* totals;   // Of the probabilities, as multiples of the best one. Undefined in a greedy row.
  float* chosen;   // The token's logit, or 0 if it is out of range.
  int32_t* ranks;  // -1 if it is.
  int32_t* kept;   // How many entries the total is of.
};

// Shorter rows go side by side, without min-p or `kept`. jax_topk/_select/tuning.py knows this.
constexpr int kMaxRowAbreast = 96;

void cpu_summarise(const SummariseProblem& problem, const Workers& workers);

}  // namespace jax_topk
