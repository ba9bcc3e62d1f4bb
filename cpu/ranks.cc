// max_over_ranks. XLA vectorises an argmax only where it unrolls it, which exact keys prevent.
#include "ranks.h"

#include <algorithm>

#include "tuning.h"
#include "vectorised.h"

namespace jax_topk {
namespace {

// Makes `width` results from `first` on. `read(rank)` points to that rank's entries.
template <ElementType kType, typename Read>
void scan_tile(const RanksProblem& problem, int64_t first, int width, Read read) {
  auto* __restrict values = static_cast<BitsOf<kType>*>(problem.values) + first;
  int32_t* __restrict winners = problem.winners + first;
  std::copy_n(read(0), width, values);
  std::fill_n(winners, width, 0);
  for (int32_t rank = 1; rank < problem.ranks; ++rank) {
    const BitsOf<kType>* __restrict own = read(rank);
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

// Makes the results from `first` to `end`.
template <ElementType kType>
JAX_TOPK_VECTORISED void scan(const RanksProblem& problem, int64_t first, int64_t end) {
  const int64_t inner = problem.inner, slab = problem.ranks * inner;
  const auto column = [&](int64_t result) {
    return static_cast<const BitsOf<kType>*>(problem.x) + result / inner * slab + result % inner;
  };
  if (inner >= kMinAdjacentColumns) {
    for (int width; first < end; first += width) {
      width = min<int64_t>(min(inner - first % inner, end - first), kRanksTile);
      scan_tile<kType>(problem, first, width,
                       [&, x = column(first)](int32_t rank) { return x + rank * inner; });
    }
  } else if (problem.ranks <= kMaxGatheredRanks) {
    // Every tile begins at the same place in a slab, so one list of places serves them all.
    const int width = min(kRanksTile / inner * inner, end - first);
    int32_t places[kRanksTile];
    for (int i = 0; i < width; ++i)
      places[i] = i < inner ? column(first + i) - column(first) : places[i - inner] + slab;
    BitsOf<kType> gathered[kRanksTile];
    for (; first < end; first += width) {
      const int count = min<int64_t>(width, end - first);
      scan_tile<kType>(problem, first, count, [&, x = column(first)](int32_t rank) {
        for (int i = 0; i < count; ++i) gathered[i] = x[rank * inner + places[i]];
        return gathered;
      });
    }
  } else {
    for (; first < end; ++first) scan_column<kType>(problem, column(first), first);
  }
}

}  // namespace

void cpu_max_over_ranks(const RanksProblem& problem, const Workers& workers) {
  const int64_t count = problem.outer * problem.inner;
  const int64_t unit = min<int64_t>(problem.inner, kRanksTile);
  workers.for_each_row(ceil_div(count, unit), unit * problem.ranks,
                       [&](int64_t first, int64_t end) {
                         with_element_type(problem.type, [&](auto type) {
                           scan<type>(problem, first * unit, min(end * unit, count));
                         });
                       });
}

}  // namespace jax_topk
