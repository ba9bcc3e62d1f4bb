// The later launches of the grid path, for a k too large for one block.
#pragma once

#include "ops/top_k/top_k.h"

namespace jax_topk {

// A grid with `blocks` blocks for each row. Every kernel of the path takes its row from y.
inline dim3 blocks_for_each_row(const TopKShape& shape, int64_t blocks) {
  return dim3(static_cast<unsigned>(blocks), static_cast<unsigned>(shape.rows));
}

// Marks the listed words that win, then writes all winners by position: to the result, or as words
// to the workspace if they are yet to be sorted.
void launch_compaction(Stream& stream, const TopKProblem& problem, const GridPlan& plan);

// Sorts those words into the result.
void launch_merge_sort(Stream& stream, const TopKProblem& problem, const GridPlan& plan);

}  // namespace jax_topk
