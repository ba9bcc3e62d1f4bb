// merge_top_k: a thread sorts the best entries of both selections.
#include "merge.h"

#include "abreast.h"
#include "select.h"
#include "tuning.h"

namespace jax_topk {
namespace {

// It takes a copy of the problem, which a store to `items` cannot alias.
template <typename Bits>
void merge_row(const MergeProblem problem, int64_t row, KeyIndex* items) {
  const int64_t k = problem.result.k;
  int64_t count = 0;
  KeyIndex bound = kWorstItem;
  for (int32_t place = 0; place < problem.result.n; ++place) {
    items[count] = problem.item<Bits>(row, place);
    count += items[count] < bound;
    if (count < selection_capacity(k)) continue;
    bound = keep_best_to_bound(items, count, k);
    count = k;
  }
  const int64_t winners = sort_smallest(items, count, k);
  for (int64_t place = 0; place < winners; ++place) problem.write<Bits>(row, place, items[place]);
  problem.result.pad<Bits>(row, winners, 1);
}

}  // namespace

void cpu_merge(const MergeProblem& problem, const Workers& workers) {
  const TopKProblem& shape = problem.result;
  if (goes_abreast(shape)) return merge_abreast(problem, workers);
  workers.for_each_row(shape.rows, kSortingCost * shape.n, [&](int64_t first, int64_t end) {
    KeyIndex on_stack[kMaxMergedWithoutWorkspace];
    with_element_bits(shape.element_bytes, [&](auto bits) {
      for (int64_t row = first; row < end; ++row) {
        merge_row<decltype(bits)>(
            problem, row,
            shape.n <= kMaxMergedWithoutWorkspace ? on_stack : problem.workspace(row));
      }
    });
  });
}

}  // namespace jax_topk
