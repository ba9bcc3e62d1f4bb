// max_over_ranks. XLA vectorises an argmax only where it unrolls it, which exact keys prevent.
#include "ranks.h"

#include <algorithm>

#include "tuning.h"
#include "vectorised.h"

namespace jax_topk {
namespace {

// Makes `width` adjacent results from `first` on.
template <ElementType kType>
void scan_tile(const RanksProblem& problem, const BitsOf<kType>* x, int64_t first, int width) {
  auto* __restrict values = static_cast<BitsOf<kType>*>(problem.values) + first;
  int32_t* __restrict winners = problem.winners + first;
  std::copy_n(x, width, values);
  std::fill_n(winners, width, 0);
  for (int32_t rank = 1; rank < problem.ranks; ++rank) {
    const BitsOf<kType>* __restrict own = x + rank * problem.inner;
    for (int i = 0; i < width; ++i) {
      const BitsOf<kType> entry = own[i], best = values[i];
      const int32_t wins = -(argmax_key<kType>(entry) > argmax_key<kType>(best));
      values[i] = best ^ (wins & (best ^ entry)), winners[i] = max(winners[i], wins & rank);
    }
  }
}

template <ElementType kType>
void scan_column(const RanksProblem& problem, const BitsOf<kType>* x, int64_t result) {
  int64_t best = INT64_MIN;
  for (int32_t rank = 0; rank < problem.ranks; ++rank) {
    const int64_t key = argmax_key<kType>(x[rank * problem.inner]);
    best = max(best, key * (int64_t{1} << 32) + INT32_MAX - rank);
  }
  const int32_t winner = problem.winners[result] = INT32_MAX - (best & INT32_MAX);
  static_cast<BitsOf<kType>*>(problem.values)[result] = x[winner * problem.inner];
}

template <ElementType kType>
void challenge(uint32_t entry, int32_t rank, uint32_t& best, int32_t& best_key, int32_t& winner) {
  const int32_t key = argmax_key<kType>(entry);
  best = choose(key > best_key, entry, best), winner = choose(key > best_key, rank, winner);
  best_key = max(best_key, key);
}

// Calls `visit(i, entry)` for kRuns runs of kRun adjacent entries, `step` apart.
template <int kRuns, int kRun, typename Bits, typename Visit>
void for_runs(const Bits* x, int64_t step, Visit visit) {
#pragma omp simd
  for (int run = 0; run < kRuns; ++run) {
    for (int i = 0; i < kRun; ++i) visit(run * kRun + i, (x + run * step)[i]);
  }
}

// Makes the results of such runs of columns, in registers.
template <ElementType kType, int kRuns, int kRun>
void scan_runs(const RanksProblem& problem, const BitsOf<kType>* x, int64_t step, int64_t first) {
  uint32_t bests[kRuns * kRun];
  int32_t keys[kRuns * kRun], winners[kRuns * kRun];
  const auto for_columns = [&](auto visit) {
    if (kRun < 4) return for_runs<kRuns, kRun>(x, step, visit);
    BitsOf<kType> joined[kRuns * kRun];  // Or else the compiler would load them one by one.
    for_runs<kRuns, kRun>(x, step, [&](int i, auto entry) { joined[i] = entry; });
    for_runs<kRuns * kRun, 1>(joined, 1, visit);
  };
  for_columns([&](int i, uint32_t entry) {
    bests[i] = entry, keys[i] = argmax_key<kType>(entry), winners[i] = 0;
  });
  for (int32_t rank = 1; rank < problem.ranks; ++rank) {
    x += problem.inner;
    for_columns([&](int i, uint32_t entry) {
      challenge<kType>(entry, rank, bests[i], keys[i], winners[i]);
    });
  }
  auto* values = static_cast<BitsOf<kType>*>(problem.values) + first;
#pragma omp simd
  for (int i = 0; i < kRuns * kRun; ++i)
    values[i] = bests[i], problem.winners[first + i] = winners[i];
}

// The next four make results from `first` on, which begins a row, and return where they stopped.

// The compiler parts a known number of adjacent ranks with shuffles.
template <ElementType kType, int kRanks>
int64_t scan_adjacent_ranks(const RanksProblem& problem, int64_t first, int64_t end) {
  const auto* x = static_cast<const BitsOf<kType>*>(problem.x);
#pragma omp simd
  for (int64_t row = first; row < end; ++row) {
    uint32_t best = x[row * kRanks];
    int32_t key = argmax_key<kType>(best), winner = 0;
#pragma GCC unroll 4
    for (int rank = 1; rank < kRanks; ++rank)
      challenge<kType>(x[row * kRanks + rank], rank, best, key, winner);
    static_cast<BitsOf<kType>*>(problem.values)[row] = best, problem.winners[row] = winner;
  }
  return end;
}

template <ElementType kType, int kInner>
int64_t scan_thin_rows(const RanksProblem& problem, int64_t first, int64_t end) {
  const auto* x = static_cast<const BitsOf<kType>*>(problem.x);
  for (; first + kVector * kInner <= end; first += kVector * kInner)
    scan_runs<kType, kVector, kInner>(problem, x + first * problem.ranks,
                                      int64_t{problem.ranks} * kInner, first);
  return first;
}

// A row's last vector reads and writes past its end. So it stops short of `end`, where another task
// begins, and what it spoils is written again.
template <ElementType kType, int kWidth>
int64_t scan_wider_rows(const RanksProblem& problem, int64_t first, int64_t end) {
  const auto* x = static_cast<const BitsOf<kType>*>(problem.x);
  for (; first + round_up<int64_t>(problem.inner, kWidth) <= end; first += problem.inner) {
    for (int i = 0; i < problem.inner; i += kWidth)
      scan_runs<kType, kWidth, 1>(problem, x + first * problem.ranks + i, 1, first + i);
  }
  return first;
}

template <ElementType kType>
int64_t scan_in_registers(const RanksProblem& problem, int64_t first, int64_t end) {
  const int64_t ranks = problem.ranks, inner = problem.inner;
  if (ranks > kMaxRanksInRegisters || inner > kRanksTile) return first;
  if (inner > 8) return scan_wider_rows<kType, kVector>(problem, first, end);
  if (inner > 4) return scan_wider_rows<kType, 8>(problem, first, end);
  if (inner == 4) return scan_thin_rows<kType, 4>(problem, first, end);
  if (inner == 3) return scan_thin_rows<kType, 3>(problem, first, end);
  if (inner == 2) return scan_thin_rows<kType, 2>(problem, first, end);
  if (ranks == 4) return scan_adjacent_ranks<kType, 4>(problem, first, end);
  if (ranks == 3) return scan_adjacent_ranks<kType, 3>(problem, first, end);
  if (ranks == 2) return scan_adjacent_ranks<kType, 2>(problem, first, end);
  return scan_thin_rows<kType, 1>(problem, first, end);
}

// Makes the results from `first` to `end`. The problem is a copy, which no store can alias.
template <ElementType kType>
JAX_TOPK_VECTORISED void scan(const RanksProblem problem, int64_t first, int64_t end) {
  const int64_t inner = problem.inner, slab = problem.ranks * inner;
  const auto column = [&](int64_t result) {
    return static_cast<const BitsOf<kType>*>(problem.x) + result / inner * slab + result % inner;
  };
  first = scan_in_registers<kType>(problem, first, end);
  if (inner >= kMinAdjacentColumns) {
    for (int width; first < end; first += width) {
      width = min<int64_t>(min(inner - first % inner, end - first), kRanksTile);
      scan_tile<kType>(problem, column(first), first, width);
    }
  } else {
    for (; first < end; ++first) scan_column<kType>(problem, column(first), first);
  }
}

}  // namespace

void cpu_max_over_ranks(const RanksProblem& problem, const Workers& workers) {
  const int64_t count = problem.outer * problem.inner;
  const int64_t unit = min<int64_t>(problem.inner, kRanksTile);  // Tasks split no shorter row.
  workers.for_each_row(ceil_div(count, unit), unit * problem.ranks,
                       [&](int64_t first, int64_t end) {
                         with_element_type(problem.type, [&](auto type) {
                           scan<type>(problem, first * unit, min(end * unit, count));
                         });
                       });
}

}  // namespace jax_topk
