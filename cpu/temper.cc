// Divides logits in one pass, with no regard for rows. Only if a quotient overflows, or a
// temperature is greedy, does it go on to find each row's best entry.
#include "temper.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "tuning.h"
#include "vectorised.h"

namespace jax_topk {
namespace {

// The places may run on into later rows. False if a row may have to keep only its best entry.
JAX_TOPK_VECTORISED bool divide(const TemperProblem& problem, int64_t row, int64_t first,
                                int64_t end) {
  const float temperature = problem.temperature(row);
  if (!(temperature >= FLT_MIN)) return false;
  float* __restrict divided = problem.divided + row * problem.input.n;
  return with_logits(problem.input, row, [=](auto bits_at) {
    uint32_t largest = 0;
    for (int64_t i = first; i < end; ++i) {
      const float logit = bit_cast<float>(bits_at(i));
      const uint32_t quotient = bit_cast<uint32_t>(logit / temperature);
      largest = max(largest, choose(logit > -INFINITY, quotient & ~kSign, 0));
      divided[i] = bit_cast<float>(choose(logit > -INFINITY, quotient, kMasked));
    }
    return largest < kInfinity;
  });
}

JAX_TOPK_VECTORISED void settle(const TemperProblem& problem, int64_t row) {
  const int64_t n = problem.input.n;
  const float temperature = problem.temperature(row);
  with_logits(problem.input, row, [&](auto bits_at) {
    uint32_t key = ~0u;
    for (int64_t i = 0; i < n; ++i) key = min(key, key_of(bits_at(i)));
    const uint32_t best = bits_of(key);
    if (temperature >= FLT_MIN && std::isfinite(bit_cast<float>(best) / temperature)) return;
    int64_t place = 0;
    while (without_nan(bits_at(place)) != best) ++place;
    std::fill_n(problem.divided + row * n, n, -INFINITY);
    problem.divided[row * n + place] = bit_cast<float>(best);
  });
}

}  // namespace

void cpu_temper(const TemperProblem& problem, const Workers& workers) {
  const Logits& input = problem.input;
  const int64_t entries = input.rows * input.n;
  const bool is_one_run = problem.has_one_temperature && !input.shared_rows.rows;
  const int64_t run = is_one_run ? entries : input.n;
  std::atomic<bool> is_settled{true};
  workers.for_each_row(entries, 1, [&](int64_t first, int64_t end) {
    for (int64_t row = first / run; row * run < end; ++row) {
      if (!divide(problem, row, max<int64_t>(first - row * run, 0), min(end - row * run, run)))
        is_settled.store(false, std::memory_order_relaxed);
    }
  });
  if (is_settled) return;
  workers.for_each_row(input.rows, input.n, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) settle(problem, row);
  });
}

}  // namespace jax_topk
