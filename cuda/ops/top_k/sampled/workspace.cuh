// What the launches of the grid path hand on to each other, for one row.
#pragma once

#include "ops/top_k/plan.cuh"
#include "select/filter.cuh"

namespace jax_topk {

// The first launch sets all of it.
struct RowState {
  KeyIndex cutoff;        // Worse items are out.
  KeyIndex first_unsure;  // Better items are in, and are marked rather than listed. May be 0.
  KeyRange range;         // Around the last winner. Empty if the sample misled.
  uint32_t listed;        // May exceed the list's capacity.
  uint32_t sure;          // How many items are better than `first_unsure`.
  uint32_t best_key;      // Of those listed.
  uint32_t shortlisted;
};
static_assert(sizeof(RowState) <= kRowStateBytes);

struct RowWorkspace {
  WorkspaceLayout layout;
  unsigned char* bytes;

  JAX_TOPK_DEVICE RowWorkspace(const TopKProblem& problem, const GridPlan& plan, int64_t row)
      : layout(plan.workspace), bytes(problem.workspace + row * problem.workspace_bytes) {}

  JAX_TOPK_DEVICE RowState& state() const { return *at<RowState>(0); }
  JAX_TOPK_DEVICE KeyIndex* items() const { return at<KeyIndex>(layout.items_offset); }
  JAX_TOPK_DEVICE GrowingList list() const { return {items(), &state().listed, layout.capacity}; }
  // False if the sample misled.
  JAX_TOPK_DEVICE bool lists_all(uint32_t winners) const {
    return state().listed >= winners && state().listed <= layout.capacity;
  }
  JAX_TOPK_DEVICE KeyIndex* after_list() const { return items() + layout.capacity; }

  // The rest is there only where the plan marks winners.
  JAX_TOPK_DEVICE uint32_t* bins() const { return at<uint32_t>(kRowStateBytes); }
  JAX_TOPK_DEVICE uint32_t* segment_counts() const { return at<uint32_t>(layout.counts_offset); }
  JAX_TOPK_DEVICE uint32_t* bitmap() const { return at<uint32_t>(layout.bitmap_offset); }

  JAX_TOPK_DEVICE void count_winners(uint32_t position, uint32_t count) const {
    atomicAdd(segment_counts() + (position >> layout.segment_bits), count);
  }

  JAX_TOPK_DEVICE void mark(uint32_t position) const {
    atomicOr(bitmap() + position / 32, 1u << position % 32);
    count_winners(position, 1);
  }

  // `mark` for a whole warp. Where winners lie side by side, they would queue for one counter.
  JAX_TOPK_DEVICE void mark_together(bool wins, uint32_t position) const {
    const uint32_t peers =
        __match_any_sync(kAllLanes, wins ? position >> layout.segment_bits : ~0u);
    if (!wins) return;
    atomicOr(bitmap() + position / 32, 1u << position % 32);
    if (__ffs(peers) - 1u == lane_id()) count_winners(position, __popc(peers));
  }

  JAX_TOPK_DEVICE void clear_segment_counts() const {
    for (int i = threadIdx.x; i < layout.segments; i += blockDim.x) segment_counts()[i] = 0;
  }

 private:
  template <typename T>
  JAX_TOPK_DEVICE T* at(int64_t offset) const {
    return reinterpret_cast<T*>(bytes + offset);
  }
};

// A grid with `blocks` blocks for each row. Every kernel of the path takes its row from y.
inline dim3 blocks_for_each_row(const TopKShape& shape, int64_t blocks) {
  return dim3(static_cast<unsigned>(blocks), static_cast<unsigned>(shape.rows));
}

void launch_slices(Stream& stream, const TopKProblem& problem, const GridPlan& plan);
// Marks the listed items that win, then writes all winners by position: to the result, or as items
// to the workspace, from which the merge sort takes them.
void launch_compaction(Stream& stream, const TopKProblem& problem, const GridPlan& plan);
void launch_merge_sort(Stream& stream, const TopKProblem& problem, const GridPlan& plan);

}  // namespace jax_topk
