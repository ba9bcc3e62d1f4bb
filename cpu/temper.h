#pragma once

#include "logits.h"
#include "workers.h"

namespace jax_topk {

// filter_logits with only a temperature.
struct TemperProblem {
  Logits input;
  const float* temperatures;
  bool has_one_temperature;  // Or else one for each row.
  float* divided;

  float temperature(int64_t row) const { return temperatures[has_one_temperature ? 0 : row]; }
};

void cpu_temper(const TemperProblem& problem, const Workers& workers);

}  // namespace jax_topk
