#pragma once

#include "logits.h"
#include "workers.h"

namespace jax_topk {

// filter_logits with neither top-k nor top-p.
struct TemperProblem {
  Logits input;
  const float* settings;  // A temperature, and min-p after it if there is one.
  bool has_min_p;
  bool has_one_request;  // Or else one for each row.
  float* divided;

  const float* request(int64_t row) const {
    return settings + (has_one_request ? 0 : row << has_min_p);
  }
  float temperature(int64_t row) const { return request(row)[0]; }
  float min_p(int64_t row) const { return has_min_p ? request(row)[1] : 0; }
};

void cpu_temper(const TemperProblem& problem, const Workers& workers);

}  // namespace jax_topk
