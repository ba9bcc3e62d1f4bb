// Shares rows, or the parts of a few long rows, among threads.
#include "top_k.h"

#include <algorithm>

#include "select.h"

namespace jax_topk {
namespace {

// A larger k selects in the workspace instead, which is always there for it.
constexpr int kMostKOnStack = 2048;
// Less work than this is not worth handing to another thread.
constexpr int64_t kTaskEntries = 1 << 16;

int64_t workspace_words(const TopKProblem& problem) {
  return problem.workspace_bytes / sizeof(Word);
}

Word* workspace_of(const TopKProblem& problem, int64_t row) {
  return reinterpret_cast<Word*>(problem.workspace + row * problem.workspace_bytes);
}

// Selects from part `part` of a row's window, cut into `parts`.
template <typename Bits>
int64_t select_part(const TopKProblem& problem, int64_t row, int64_t part, int64_t parts,
                    Word* words) {
  const Window window = problem.window(row);
  const int64_t first = window.length * part / parts, end = window.length * (part + 1) / parts;
  return select_best(problem.entries<Bits>(row, window) + first, sizeof(Bits), end - first,
                     window.begin + first, problem.codec, problem.k, words);
}

template <typename Bits>
void write_row(const TopKProblem& problem, int64_t row, Word* words, int64_t count) {
  const auto swap_halves = [](Word word) { return make_word(low_half(word), high_half(word)); };
  if (!problem.sorted) std::transform(words, words + count, words, swap_halves);
  sort_words(words, count);
  for (int64_t place = 0; place < count; ++place) {
    const Word word = problem.sorted ? words[place] : swap_halves(words[place]);
    problem.write<Bits>(row * problem.k + place, problem.codec.bits<Bits>(high_half(word)),
                        low_half(word));
  }
  problem.pad<Bits>(row, count, 1);
}

template <typename Bits>
void select_whole_rows(const TopKProblem& problem, const Workers& workers) {
  const int64_t rows_per_task = ceil_div<int64_t>(kTaskEntries, problem.n);
  workers.for_each(ceil_div(problem.rows, rows_per_task), [&](int64_t task) {
    Word on_stack[selection_capacity(kMostKOnStack)];
    const int64_t end = lesser(problem.rows, (task + 1) * rows_per_task);
    for (int64_t row = task * rows_per_task; row < end; ++row) {
      Word* words = problem.k <= kMostKOnStack ? on_stack : workspace_of(problem, row);
      write_row<Bits>(problem, row, words, select_part<Bits>(problem, row, 0, 1, words));
    }
  });
}

// Each part leaves its best k in the workspace.
template <typename Bits>
void select_split_rows(const TopKProblem& problem, const Workers& workers, int64_t parts) {
  workers.for_each(problem.rows * parts, [&](int64_t task) {
    Word words[selection_capacity(kMostKOnStack)];
    const int64_t row = task / parts, part = task % parts;
    std::fill(words + select_part<Bits>(problem, row, part, parts, words), words + problem.k,
              kWorstWord);
    std::copy_n(words, problem.k, workspace_of(problem, row) + part * problem.k);
  });
  workers.for_each(problem.rows, [&](int64_t row) {
    Word* words = workspace_of(problem, row);
    const int64_t count = std::remove(words, words + parts * problem.k, kWorstWord) - words;
    keep_smallest(words, count, problem.k);
    write_row<Bits>(problem, row, words, lesser<int64_t>(count, problem.k));
  });
}

template <typename Bits>
void select_rows(const TopKProblem& problem, const Workers& workers) {
  const int64_t parts = std::min({workers.threads / problem.rows, problem.n / (4 * kTaskEntries),
                                  workspace_words(problem) / problem.k});
  if (parts > 1 && problem.k <= kMostKOnStack) {
    select_split_rows<Bits>(problem, workers, parts);
  } else {
    select_whole_rows<Bits>(problem, workers);
  }
}

}  // namespace

bool cpu_top_k(const TopKProblem& problem, const Workers& workers) {
  if (problem.k > kMostKOnStack && workspace_words(problem) < selection_capacity(problem.k)) {
    return false;
  }
  with_element_bits(problem.element_bytes,
                    [&](auto bits) { select_rows<decltype(bits)>(problem, workers); });
  return true;
}

}  // namespace jax_topk
