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

bool is_greedy(uint32_t best_key, float temperature) {
  return !((temperature >= FLT_MIN) & (std::fabs(logit_of(best_key) / temperature) <= FLT_MAX));
}

// Writes the row if only its best entry stays, and tells whether it did.
bool settle(const TemperProblem& problem, int64_t row, uint32_t key) {
  const int64_t n = problem.input.n;
  const float temperature = problem.requests.temperature(row), best = logit_of(key);
  const bool greedy = is_greedy(key, temperature);
  if (!greedy && !(problem.requests.min_p(row) > 1)) return false;
  uint32_t place = ~0u;
  with_logits(problem.input, row, [&](auto bits_at) {
    for (int32_t i = 0; i < n; ++i) place = min(place, choose(key_of(bits_at(i)) == key, i, ~0u));
  });
  std::fill_n(problem.divided + row * n, n, -INFINITY);
  problem.divided[row * n + place] = greedy ? best : best / temperature;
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
  const float least = least_logit(key, problem.requests.temperature(row),
                                  log_of_min_p(problem.requests.min_p(row)));
  over_parts([&](int64_t first, int64_t end) { divide(problem, row, first, end, least); });
}

template <typename Value>
using ByRow = Value[kRowsAbreast];

// Of `count` adjacent rows of keys. It looks a little past the last, and ignores what it sees.
void find_best_keys(const uint32_t* keys, int count, int64_t n, ByRow<uint32_t>& bests) {
  constexpr int kWidth = kVector / 2;
  if (n < kWidth) {
    std::fill_n(bests, kRowsAbreast, ~0u);
    for (int i = 0; i < n; ++i) {
#pragma omp simd
      for (int64_t row = 0; row < count; ++row) bests[row] = min(bests[row], (keys + i)[row * n]);
    }
    return;
  }
  for (int row = 0, length = n; row < count; ++row, keys += n) {
    uint32_t best = ~0u;
#pragma omp simd simdlen(kWidth) reduction(min : best)
    for (int i = 0; i < round_up(length, kWidth); ++i)
      best = min(best, keys[i] | -uint32_t{i >= length});
    bests[row] = best;
  }
}

void read_requests(const Requests& requests, int64_t first, int count, ByRow<float>& temperatures,
                   ByRow<double>& log_min_ps) {
  if (requests.is_shared) {
    std::fill_n(temperatures, kRowsAbreast, requests.temperature(0));
    std::fill_n(log_min_ps, kRowsAbreast, log_of_min_p(requests.min_p(0)));
    return;
  }
  for (int row = 0; row < count; ++row) {
    const float min_p = requests.min_p(first + row);
    const bool repeats = row > 0 && min_p == requests.min_p(first + row - 1);
    temperatures[row] = requests.temperature(first + row);
    log_min_ps[row] = repeats ? log_min_ps[row - 1] : log_of_min_p(min_p);
  }
}

// Gives each entry its row's value. A row's last vector runs on past its end.
void spread(const ByRow<float>& values, int count, int64_t n, float* __restrict entries) {
  for (int row = 0; row < count; ++row) {
    for (int first = 0; first < n; first += kVector) {
#pragma omp simd
      for (int i = 0; i < kVector; ++i) entries[row * n + first + i] = values[row];
    }
  }
}

// Short rows find their cuts side by side, and are then divided as one run.
JAX_TOPK_VECTORISED void filter_abreast(const TemperProblem& problem, int64_t first, int count) {
  constexpr int kEntries = kRowsAbreast * kMaxRowAbreast + kVector;
  const int64_t n = problem.input.n, adjacent_rows = problem.input.shared_rows.rows ? 1 : count;
  alignas(64) uint32_t keys[kEntries];
  for (int row = 0; row < count; row += adjacent_rows) {
    with_logits(problem.input, first + row, [&](auto bits_at) {
      for (int i = 0; i < adjacent_rows * n; ++i) keys[row * n + i] = key_of(bits_at(i));
    });
  }
  std::fill_n(keys + count * n, kVector, 0);
  ByRow<uint32_t> bests;
  ByRow<float> temperatures, cuts;
  ByRow<double> log_min_ps;
  find_best_keys(keys, count, n, bests);
  read_requests(problem.requests, first, count, temperatures, log_min_ps);
  ByRow<int> keeps_one;
  int lone_count = 0;
  for (int row = 0; row < count; ++row) {
    cuts[row] = least_logit(bests[row], temperatures[row], log_min_ps[row]);
    lone_count += keeps_one[row] = is_greedy(bests[row], temperatures[row]) | (log_min_ps[row] > 0);
  }
  alignas(64) float least[kEntries], divisors[kEntries];
  spread(cuts, count, n, least), spread(temperatures, count, n, divisors);
  float* __restrict divided = problem.divided + first * n;
  for (int i = 0; i < count * n; ++i) {
    const float logit = logit_of(keys[i]);
    divided[i] = bit_cast<float>(
        choose(logit >= least[i], bit_cast<uint32_t>(logit / divisors[i]), kMasked));
  }
  ByRow<int> lone_rows;  // A branch for each row would be mispredicted.
  for (int row = 0, i = 0; i < lone_count; i += keeps_one[row++]) lone_rows[i] = row;
  for (int i = 0; i < lone_count; ++i) settle(problem, first + lone_rows[i], bests[lone_rows[i]]);
}

}  // namespace

void cpu_temper(const TemperProblem& problem, const Workers& workers) {
  const Logits& input = problem.input;
  if (problem.requests.has_min_p && input.n <= kMaxRowAbreast) {
    return workers.for_each_row(input.rows, input.n, [&](int64_t first, int64_t end) {
      for (; first < end; first += kRowsAbreast)
        filter_abreast(problem, first, min<int64_t>(kRowsAbreast, end - first));
    });
  }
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
