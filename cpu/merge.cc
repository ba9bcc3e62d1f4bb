// merge_top_k: a thread zips two selections that are in order, and sorts the best of any others.
#include "merge.h"

#include "abreast.h"
#include "select.h"
#include "tuning.h"
#include "vectorised.h"

namespace jax_topk {
namespace {

constexpr int kBlock = 32;  // Entries tested at once.

// One row of one selection.
template <typename Bits>
struct List {
  List(const Selection& selection, int64_t row, KeyCodec codec)
      : values(static_cast<const Bits*>(selection.values) + row * selection.width),
        indices(selection.indices + row * selection.width),
        width(selection.width),
        codec(codec) {}

  // As MergeProblem::item, whose test for padding would keep GCC from vectorising count_better.
  // Here the sign of a negative index spreads over its item, which is then the worst.
  KeyIndex operator[](int64_t place) const {
    const int64_t index = indices[place];
    return make_item(codec.key<Bits>(values[place]), index) | index >> 63;
  }

  void copy(int64_t first, int64_t count, KeyIndex* items) const {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) items[i] = (*this)[first + i];
  }

  int64_t count_better(int64_t first, int64_t count, KeyIndex bound) const {
    int64_t better = 0;
    for (int64_t i = 0; i < count; ++i) better += (*this)[first + i] < bound;
    return better;
  }

  bool is_in_order() const {
    int64_t place = 1, descents = 0;
    for (; !descents && place + kBlock <= width; place += kBlock) {
#pragma GCC unroll 1
      for (int i = 0; i < kBlock; ++i) descents += (*this)[place + i] < (*this)[place + i - 1];
    }
    for (; !descents && place < width; ++place) descents += (*this)[place] < (*this)[place - 1];
    return !descents;
  }

  const Bits* values;
  const int32_t* indices;
  int64_t width;
  KeyCodec codec;
};

// Unlike std::remove_if, it has no branch to mispredict.
void keep_better(KeyIndex* items, int64_t count, KeyIndex bound) {
  for (int64_t i = 0, kept = 0; i < count; ++i) {
    const KeyIndex item = items[kept] = items[i];
    kept += item < bound;
  }
}

// Both ways write a row's winners, and return how many there are.
template <typename Bits>
int64_t zip(const MergeProblem& problem, int64_t row, List<Bits> a, List<Bits> b, KeyIndex* items) {
  const int64_t k = problem.result.k;
  KeyIndex *from_a = items, *from_b = items + min(k, a.width) + 1;
  a.copy(0, min(k, a.width), from_a);
  b.copy(0, min(k, b.width), from_b);
  from_a[min(k, a.width)] = from_b[min(k, b.width)] = kWorstItem;
  for (int64_t place = 0; place < k; ++place) {
    const KeyIndex best = min(*from_a, *from_b);
    if (best == kWorstItem) return place;
    const bool is_from_a = best == *from_a;
    from_a += is_from_a, from_b += !is_from_a;
    problem.write<Bits>(row, place, best);
  }
  return k;
}

template <typename Bits>
int64_t sort_best(const MergeProblem& problem, int64_t row, List<Bits> a, List<Bits> b,
                  KeyIndex* items) {
  const int64_t k = problem.result.k;
  int64_t count = 0;
  KeyIndex bound = kWorstItem;
  for (const List<Bits>& list : {a, b}) {
    for (int64_t first = 0; first < list.width; first += kBlock) {
      const int64_t length = min<int64_t>(kBlock, list.width - first);
      const int64_t better = list.count_better(first, length, bound);
      if (better == 0) continue;
      list.copy(first, length, items + count);
      if (better < length) keep_better(items + count, length, bound);
      count += better;
      if (count + kBlock <= selection_capacity(k)) continue;
      bound = keep_best_to_bound(items, count, k);
      count = k;
    }
  }
  const int64_t winners = sort_smallest(items, count, k);
  for (int64_t place = 0; place < winners; ++place) problem.write<Bits>(row, place, items[place]);
  return winners;
}

// It takes a copy of the problem, which a store to `items` cannot alias.
JAX_TOPK_VECTORISED void merge_rows(const MergeProblem problem, int64_t first, int64_t end) {
  const TopKProblem& result = problem.result;
  KeyIndex on_stack[kMaxMergedWithoutWorkspace + 2];  // A workspace has two spare items too.
  with_element_bits(result.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    for (int64_t row = first; row < end; ++row) {
      KeyIndex* items = result.n <= kMaxMergedWithoutWorkspace ? on_stack : problem.workspace(row);
      const List<Bits> a(problem.a, row, result.codec), b(problem.b, row, result.codec);
      const int64_t winners = a.is_in_order() && b.is_in_order()
                                  ? zip(problem, row, a, b, items)
                                  : sort_best(problem, row, a, b, items);
      result.pad<Bits>(row, winners, 1);
    }
  });
}

}  // namespace

void cpu_merge(const MergeProblem& problem, const Workers& workers) {
  const TopKProblem& shape = problem.result;
  if (goes_abreast(shape)) return merge_abreast(problem, workers);
  workers.for_each_row(shape.rows, kSortingCost * shape.n,
                       [&](int64_t first, int64_t end) { merge_rows(problem, first, end); });
}

}  // namespace jax_topk
