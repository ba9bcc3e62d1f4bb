// Without min-p, it divides logits in one pass, with no regard for rows. Only if a quotient
// overflows, or a temperature is greedy, does it go on to find each row's best entry.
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
                                int64_t end, float least = -FLT_MAX) {
  const float temperature = problem.requests.temperature(row);
  if (!(temperature >= FLT_MIN)) return false;
  float* __restrict divided = problem.divided + row * problem.input.n;
  return with_logits(problem.input, row, [=](auto bits_at) {
    uint32_t largest = 0;
    for (int64_t i = first; i < end; ++i) {
      const float logit = bit_cast<float>(bits_at(i));
      const uint32_t quotient = bit_cast<uint32_t>(logit / temperature);
      largest = max(largest, choose(logit >= least, quotient & ~kSign, 0));
      divided[i] = bit_cast<float>(choose(logit >= least, quotient, kMasked));
    }
    return largest < kInfinity;
  });
}

JAX_TOPK_VECTORISED uint32_t best_key(const Logits& input, int64_t row, int64_t first,
                                      int64_t end) {
  return with_logits(input, row, [=](auto bits_at) {
    uint32_t key = ~0u;
    for (int64_t i = first; i < end; ++i) key = min(key, key_of(bits_at(i)));
    return key;
  });
}

// Writes the row if only its best entry stays, and tells whether it did.
bool settle(const TemperProblem& problem, int64_t row, uint32_t key) {
  const int64_t n = problem.input.n;
  const float temperature = problem.requests.temperature(row), best = bit_cast<float>(bits_of(key));
  const bool is_greedy = !(temperature >= FLT_MIN && std::isfinite(best / temperature));
  if (!is_greedy && !(problem.requests.min_p(row) > 1)) return false;
  int64_t place = 0;
  with_logits(problem.input, row, [&](auto bits_at) {
    while (key_of(bits_at(place)) != key) ++place;
  });
  std::fill_n(problem.divided + row * n, n, -INFINITY);
  problem.divided[row * n + place] = is_greedy ? best : best / temperature;
  return true;
}

void filter_by_min_p(const TemperProblem& problem, int64_t row, const Workers& workers) {
  const int64_t n = problem.input.n;
  const auto over_parts = [&](auto read) {
    n <= kTaskEntries ? read(0, n) : workers.for_each_row(n, 1, read);
  };
  std::atomic<uint32_t> key{~0u};
  over_parts([&](int64_t first, int64_t end) {
    const uint32_t own = best_key(problem.input, row, first, end);
    for (uint32_t seen = key; own < seen && !key.compare_exchange_weak(seen, own);) continue;
  });
  if (settle(problem, row, key)) return;
  const float least = least_logit(bit_cast<float>(bits_of(key)), problem.requests.temperature(row),
                                  problem.requests.min_p(row));
  over_parts([&](int64_t first, int64_t end) { divide(problem, row, first, end, least); });
}

}  // namespace

void cpu_temper(const TemperProblem& problem, const Workers& workers) {
  const Logits& input = problem.input;
  if (problem.requests.has_min_p) {
    return workers.for_each_row(input.rows, input.n, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) filter_by_min_p(problem, row, workers);
    });
  }
  const int64_t entries = input.rows * input.n;
  const bool is_one_run = problem.requests.is_shared && !input.shared_rows.rows;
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
    for (int64_t row = first; row < end; ++row)
      settle(problem, row, best_key(input, row, 0, input.n));
  });
}

}  // namespace jax_topk
