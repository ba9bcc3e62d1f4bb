// Shares rows, or the parts of a few long rows, among threads.
#include "top_k.h"

#include <algorithm>

#include "abreast.h"
#include "select.h"
#include "tuning.h"

namespace jax_topk {
namespace {

// A larger k selects in the workspace instead, which is always there for it.
constexpr int kMaxKOnStack = 2048;

int64_t workspace_items(const TopKProblem& problem) {
  return problem.workspace_bytes / sizeof(KeyIndex);
}

KeyIndex* workspace_of(const TopKProblem& problem, int64_t row) {
  return reinterpret_cast<KeyIndex*>(problem.workspace + row * problem.workspace_bytes);
}

// Selects from part `part` of a row's window, cut into `parts`.
template <typename Bits>
int64_t select_part(const TopKProblem& problem, int64_t row, int64_t part, int64_t parts,
                    KeyIndex* items) {
  const Window window = problem.window(row);
  const int64_t first = window.length * part / parts, end = window.length * (part + 1) / parts;
  return select_best(problem.entries<Bits>(row, window) + first, end - first, window.begin + first,
                     problem.codec, problem.k, items);
}

template <typename Bits>
void write_row(const TopKProblem& problem, int64_t row, KeyIndex* items, int64_t count) {
  if (!problem.sorted) std::transform(items, items + count, items, swap_halves);
  sort_items(items, count);
  for (int64_t place = 0; place < count; ++place) {
    const KeyIndex item = problem.sorted ? items[place] : swap_halves(items[place]);
    problem.write<Bits>(row * problem.k + place, problem.codec.bits<Bits>(key_of(item)),
                        index_of(item));
  }
  problem.pad<Bits>(row, count, 1);
}

template <typename Bits>
void select_whole_rows(const TopKProblem& problem, const Workers& workers) {
  const int64_t cost = problem.n + kSortingCost * problem.k;
  workers.for_each_row(problem.rows, cost, [&](int64_t first, int64_t end) {
    KeyIndex on_stack[selection_capacity(kMaxKOnStack)];
    for (int64_t row = first; row < end; ++row) {
      KeyIndex* items = problem.k <= kMaxKOnStack ? on_stack : workspace_of(problem, row);
      write_row<Bits>(problem, row, items, select_part<Bits>(problem, row, 0, 1, items));
    }
  });
}

// Each part leaves its best k in the workspace.
template <typename Bits>
void select_split_rows(const TopKProblem& problem, const Workers& workers, int64_t parts) {
  workers.for_each(problem.rows * parts, [&](int64_t task) {
    KeyIndex items[selection_capacity(kMaxKOnStack)];
    const int64_t row = task / parts, part = task % parts;
    std::fill(items + select_part<Bits>(problem, row, part, parts, items), items + problem.k,
              kWorstItem);
    std::copy_n(items, problem.k, workspace_of(problem, row) + part * problem.k);
  });
  workers.for_each(problem.rows, [&](int64_t row) {
    KeyIndex* items = workspace_of(problem, row);
    const int64_t count = std::remove(items, items + parts * problem.k, kWorstItem) - items;
    keep_smallest(items, count, problem.k);
    write_row<Bits>(problem, row, items, min<int64_t>(count, problem.k));
  });
}

template <typename Bits>
void select_rows(const TopKProblem& problem, const Workers& workers) {
  const int64_t parts = std::min({workers.threads / problem.rows, problem.n / kPartEntries,
                                  workspace_items(problem) / problem.k});
  if (parts > 1 && problem.k <= kMaxKOnStack) {
    select_split_rows<Bits>(problem, workers, parts);
  } else {
    select_whole_rows<Bits>(problem, workers);
  }
}

}  // namespace

bool cpu_top_k(const TopKProblem& problem, bool are_scores, const Workers& workers) {
  if (problem.k > kMaxKOnStack && workspace_items(problem) < selection_capacity(problem.k)) {
    return false;
  }
  if (are_scores) {
    select_rows<Score>(problem, workers);
  } else if (goes_abreast(problem)) {
    select_abreast(problem, workers);
  } else {
    with_element_bits(problem.element_bytes,
                      [&](auto bits) { select_rows<decltype(bits)>(problem, workers); });
  }
  return true;
}

}  // namespace jax_topk
