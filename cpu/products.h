#pragma once

#include "logits.h"
#include "workers.h"

namespace jax_topk {

// The lanes that share a sum, so they decide how it rounds. No vector may be shorter, as
// jax_topk/_search/cpu.py knows.
constexpr int kProductLanes = 32;

// The products of a few float32 vectors with a run of many, for each entry of a stack.
struct ProductsProblem {
  int64_t stack, few_count, count;
  const float* few;            // [stack, few_count, depth]
  Logits many;                 // A row for each vector, of all the entries.
  int64_t first, many_stride;  // In rows. The stride is 0 where the stack shares them.
  bool many_go_down;
  float* products;  // [stack, few_count, count], or else [stack, count, few_count].
};

// Every zero is +0, and every NaN the quiet one with no sign or payload.
void cpu_products(const ProductsProblem& problem, const Workers& workers);

}  // namespace jax_topk
