#pragma once

#include "logits.h"
#include "workers.h"

namespace jax_topk {

// What log_probs with neither top-k nor top-p needs of whole rows. NaN counts as -inf, and every
// array but the input has each row's in turn.
struct SummariseProblem {
  Logits input;
  Requests requests;
  const int32_t* tokens;
  float* best;
  int32_t* best_tokens;
  float* totals;  // Of the probabilities, as multiples of the best one. Undefined in a greedy row.
  float* chosen;  // The token's logit, or 0 if it is out of range.
  // Its rank, or -1 if it is. With min-p, how many entries the total is of comes after that.
  int32_t* counts;
};

// Rows that go side by side take no min-p.
void cpu_summarise(const SummariseProblem& problem, const Workers& workers);

}  // namespace jax_topk
