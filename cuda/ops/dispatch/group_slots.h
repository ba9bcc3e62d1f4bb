#pragma once

#include "arch/stream.h"

#include "ops/top_k/plan.cuh"

namespace jax_topk {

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

  JAX_TOPK_SHARED uint32_t chunk_slots() const { return ceil_div(count, chunks); }
  JAX_TOPK_SHARED uint32_t first_slot(uint32_t chunk) const {
    return lesser(count, chunk * chunk_slots());
  }
};

void launch_group_slots(Stream& stream, const SlotsProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
