// The host side of dispatch and its counting sort, and their tuned numbers.
#pragma once

#include "arch/device_limits.h"
#include "arch/stream.h"

namespace jax_topk {

struct DispatchTuning {
  // Sorting the choices in chunks costs a launch, and each chunk a row of counts. A list that is
  // long enough to be cut must fill at least one chunk.
  uint32_t min_choices_to_chunk = 24 << 10, min_chunk_choices = 2048;
  // More warps read a list sooner, but each needs cursors of its own. So short lists take fewer.
  uint32_t max_short_list = 2048, short_list_threads = 256;
  // Sharing rows out by their slots takes a microsecond or two, and twice the cursors. So it is for
  // long lists, and blocks with neither very few rows nor very many.
  uint32_t min_slots_to_balance = 16 << 10, min_rows_to_balance = 4, max_rows_to_balance = 256;
  // Threads that clear spare rows. More only add blocks to schedule.
  int clearing_threads_per_multiprocessor = 2048;
  // Of a short list that every block orders for itself. More take longer than a launch to sort it.
  int counted_per_multiprocessor = 256;
};

constexpr TuningRow<DispatchTuning> kDispatchTuning[] = {{90}};  // Measured on an H100.

// A stable counting sort of each of `lists` lists. jax_topk/_moe/slots.py describes the results.
struct SlotsProblem {
  int64_t lists;
  uint32_t count;
  uint32_t rows;
  const uint32_t* indices;  // [lists, count]; a negative one is a large one here.
  uint32_t* starts;         // [lists, rows + 1]
  uint32_t* slots;          // [lists, count]
  bool gives_places;  // `slots` gets the inverse: for each filled slot, its place in the order.
  // Each list may be cut into chunks that are sorted apart. `starts` then has an axis for them.
  uint32_t chunks = 1;

  JAX_TOPK_HOST_DEVICE uint32_t chunk_slots() const { return ceil_div(count, chunks); }
  JAX_TOPK_HOST_DEVICE uint32_t first_slot(uint32_t chunk) const {
    return min(count, chunk * chunk_slots());
  }
};

void launch_group_slots(Stream& stream, const SlotsProblem& problem, const DeviceLimits& device);

// Part of the workspace's size, so saved programs hold it.
constexpr uint32_t max_dispatch_chunks(uint32_t experts) { return experts <= 2048 ? 64 : 0; }

// `batches` separate dispatches. Every array starts with that axis.
struct DispatchProblem {
  int64_t batches;
  uint32_t tokens, choices, experts, capacity;
  int64_t row_bytes;
  const void* x;           // [tokens, row_bytes]
  const uint32_t* chosen;  // [tokens, choices]; a negative expert is a large one here.
  void* rows;              // [capacity, row_bytes]
  int32_t* group_sizes;    // [experts]
  int32_t* slots;          // [tokens, choices]
  int32_t* row_experts;    // [capacity]
  int32_t* row_sources;    // [capacity]
  uint32_t* starts;        // [experts + 1], workspace
  uint32_t* places;        // [tokens, choices], workspace
  uint32_t* chunk_starts;  // [max_dispatch_chunks, experts + 1], workspace
};

// Fills the problem's `starts`, and its `places` for the choices that are in range.
void launch_place_choices(Stream& stream, const DispatchProblem& problem,
                          const DeviceLimits& device);
void launch_dispatch(Stream& stream, const DispatchProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
