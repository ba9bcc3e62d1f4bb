#pragma once

#include "logits.h"
#include "workers.h"

namespace jax_topk {

// filter_logits with neither top-k nor top-p.
struct TemperProblem {
  Logits input;
  Requests requests;
  float* divided;
};

void cpu_temper(const TemperProblem& problem, const Workers& workers);

}  // namespace jax_topk
