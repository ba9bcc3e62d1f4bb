// Reads a row once for its best entry and the token's rank, and once more for its total.
#include "summarise.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "tuning.h"
#include "vectorised.h"

namespace jax_topk {
namespace {

// For x up to 0, to within two units in the last place. Below -87, and for NaN, it is 0.
float exp_of_ratio(float x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const float rounded = x * kLog2E + kRounder, power = rounded - kRounder;
  const float rest = x - power * kLn2High - power * kLn2Low;
  float series = 1.f / 5040;
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = series * rest + term;
  const uint32_t scaled = bit_cast<uint32_t>(series) + (bit_cast<uint32_t>(rounded) << 23);
  return bit_cast<float>(choose(x > -87.f, scaled, 0));
}

// Gives an entry's probability as a multiple of the best one. Shrunk logits cannot overflow when
// they are subtracted, and `gain` is a normal number for every temperature that is.
struct Scale {
  float shrink, shrunk_best, gain;

  static Scale of(uint32_t best, float temperature) {
    const float shrink = temperature > 1 ? 0.125f : 0.5f;
    return {shrink, bit_cast<float>(best) * shrink, 1 / shrink / temperature};
  }

  float mass(uint32_t bits) const {
    return exp_of_ratio((bit_cast<float>(bits) * shrink - shrunk_best) * gain);
  }
};

bool is_ahead(uint32_t key, int32_t place, uint32_t own_key, int32_t token) {
  return key < own_key + (place < token);
}

// One that is out of range is read as the first.
int32_t token_to_read(const SummariseProblem& problem, int64_t row) {
  const int32_t token = problem.tokens[row];
  return token >= 0 && token < problem.input.n ? token : 0;
}

// Of a row, or of a part of one.
struct Summary {
  uint32_t own_key = ~0u, best_key = ~0u, ahead = 0, best_token = 0;
  double total = 0;
  uint32_t kept = 0;

  void add(const Summary& later) {
    if (later.best_key < best_key) best_key = later.best_key, best_token = later.best_token;
    own_key = later.own_key, ahead += later.ahead, total += later.total, kept += later.kept;
  }

  void write(const SummariseProblem& problem, int64_t row) const {
    const bool has_token = problem.tokens[row] == token_to_read(problem, row);
    problem.best[row] = logit_of(best_key);
    problem.best_tokens[row] = best_token, problem.totals[row] = total;
    problem.chosen[row] = has_token ? logit_of(own_key) : 0;
    int32_t* counts = problem.counts + (row << problem.requests.has_min_p);
    counts[0] = has_token ? static_cast<int32_t>(ahead) : -1;
    if (problem.requests.has_min_p) counts[1] = kept;
  }
};

// Rows too short to fill vectors are turned, so that each has a lane.
JAX_TOPK_VECTORISED void summarise_abreast(const SummariseProblem& problem, int64_t first,
                                           int count) {
  const int32_t n = problem.input.n;
  uint32_t bits[kMaxRowAbreast][kRowsAbreast], own_keys[kRowsAbreast];
  int32_t tokens[kRowsAbreast];
  for (int lane = 0; lane < count; ++lane) {
    with_logits(problem.input, first + lane, [&](auto bits_at) {
      for (int32_t i = 0; i < n; ++i) bits[i][lane] = bits_at(i);
    });
    tokens[lane] = token_to_read(problem, first + lane);
    own_keys[lane] = key_of(bits[tokens[lane]][lane]);
  }
  uint32_t best_keys[kRowsAbreast], best_tokens[kRowsAbreast] = {}, ahead[kRowsAbreast] = {};
  std::fill_n(best_keys, kRowsAbreast, ~0u);
  for (int32_t i = 0; i < n; ++i) {
    for (int lane = 0; lane < count; ++lane) {
      const uint32_t key = key_of(bits[i][lane]);
      best_tokens[lane] = choose(key < best_keys[lane], i, best_tokens[lane]);
      best_keys[lane] = min(best_keys[lane], key);
      ahead[lane] += is_ahead(key, i, own_keys[lane], tokens[lane]);
    }
  }
  float shrinks[kRowsAbreast], shrunk_bests[kRowsAbreast], gains[kRowsAbreast];
  for (int lane = 0; lane < count; ++lane) {
    const Scale scale =
        Scale::of(bits_of(best_keys[lane]), problem.requests.temperature(first + lane));
    shrinks[lane] = scale.shrink, shrunk_bests[lane] = scale.shrunk_best, gains[lane] = scale.gain;
  }
  double totals[kRowsAbreast] = {};
  for (int32_t i = 0; i < n; ++i) {
    for (int lane = 0; lane < count; ++lane)
      totals[lane] += Scale{shrinks[lane], shrunk_bests[lane], gains[lane]}.mass(bits[i][lane]);
  }
  for (int lane = 0; lane < count; ++lane) {
    Summary{own_keys[lane], best_keys[lane], ahead[lane], best_tokens[lane], totals[lane]}.write(
        problem, first + lane);
  }
}

// The first read, of the places from `first` up to `end`. It leaves out the total.
JAX_TOPK_VECTORISED Summary rank(const SummariseProblem& problem, int64_t row, int32_t first,
                                 int32_t end) {
  const int32_t token = token_to_read(problem, row);
  const auto run_end = [&](int32_t begin) { return begin + min(kRankedRun, end - begin); };
  return with_logits(problem.input, row, [&](auto bits_at) {
    Summary summary;
    for (int32_t begin = first; begin < end; begin = run_end(begin)) {
      Summary run{key_of(bits_at(token))};
      run.best_token = begin;
      for (int32_t i = begin; i < run_end(begin); ++i) {
        const uint32_t key = key_of(bits_at(i));
        run.best_key = min(run.best_key, key), run.ahead += is_ahead(key, i, run.own_key, token);
      }
      summary.add(run);
    }
    const int32_t best_run = std::exchange(summary.best_token, INT32_MAX);
    for (int32_t i = best_run; i < run_end(best_run); ++i) {
      const bool is_best = key_of(bits_at(i)) == summary.best_key;
      summary.best_token = min(summary.best_token, choose(is_best, i, INT32_MAX));
    }
    return summary;
  });
}

// The second, once the whole row's best entry is known.
JAX_TOPK_VECTORISED void weigh(const SummariseProblem& problem, int64_t row, int32_t first,
                               int32_t end, uint32_t best_key, Summary& summary) {
  const uint32_t best = bits_of(best_key);
  const Scale scale = Scale::of(best, problem.requests.temperature(row));
  const float least = least_logit(best_key, problem.requests.temperature(row),
                                  log_of_min_p(problem.requests.min_p(row)));
  with_logits(problem.input, row, [&](auto bits_at) {
    double total = 0;
    uint32_t kept = 0;
#pragma omp simd simdlen(32) reduction(+ : total, kept)
    for (int32_t i = first; i < end; ++i) {
      const bool is_kept = bit_cast<float>(bits_at(i)) >= least;
      total += scale.mass(choose(is_kept, bits_at(i), kMasked)), kept += is_kept;
    }
    summary.total = total, summary.kept = kept;
  });
}

void summarise_row(const SummariseProblem& problem, int64_t row) {
  Summary summary = rank(problem, row, 0, problem.input.n);
  weigh(problem, row, 0, problem.input.n, summary.best_key, summary);
  summary.write(problem, row);
}

// The parts depend on the row's length alone, so neither its batch nor the threads move its total.
void summarise_in_parts(const SummariseProblem& problem, int64_t row, const Workers& workers) {
  const int64_t n = problem.input.n;
  std::vector<Summary> parts(ceil_div(n, kPartEntries));
  const auto over_parts = [&](auto read) {
    workers.for_each(parts.size(), [&](int64_t i) {
      read(i * kPartEntries, min(n, (i + 1) * kPartEntries), parts[i]);
    });
    Summary whole;
    for (const Summary& part : parts) whole.add(part);
    return whole;
  };
  const Summary ranked = over_parts(
      [&](int32_t first, int32_t end, Summary& part) { part = rank(problem, row, first, end); });
  const Summary weighed = over_parts([&](int32_t first, int32_t end, Summary& part) {
    weigh(problem, row, first, end, ranked.best_key, part);
  });
  weighed.write(problem, row);
}

}  // namespace

void cpu_summarise(const SummariseProblem& problem, const Workers& workers) {
  const Logits& input = problem.input;
  if (input.n <= kMaxRowAbreast) {
    workers.for_each_row(input.rows, input.n, [&](int64_t first, int64_t end) {
      for (; first < end; first += kRowsAbreast)
        summarise_abreast(problem, first, min<int64_t>(kRowsAbreast, end - first));
    });
  } else if (input.n <= kPartEntries) {
    workers.for_each_row(input.rows, input.n, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) summarise_row(problem, row);
    });
  } else {
    workers.for_each(input.rows, [&](int64_t row) { summarise_in_parts(problem, row, workers); });
  }
}

}  // namespace jax_topk
