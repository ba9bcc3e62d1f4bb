#pragma once

#include "select/filter.cuh"

namespace jax_topk {

// A list in workspace, which a block fills from shared memory at its end. One counter takes an
// atomic every nanosecond or so, and an atomic for each tile would then set the pace.
class StagedList {
 public:
  static constexpr uint32_t kStagedItems = 1024;

  struct Storage {
    uint32_t count, first_unused, first_slot;
    KeyIndex items[kStagedItems];
  };

  // A barrier must follow.
  JAX_TOPK_DEVICE StagedList(GrowingList list, Storage& stage) : list_(list), stage_(stage) {
    if (threadIdx.x == 0) stage_.count = 0, stage_.first_unused = kStagedItems;
  }

  JAX_TOPK_DEVICE bool reserve(uint32_t wanted, KeyIndex*& room) const {
    const uint32_t first = warp_reserve(&stage_.count, wanted);
    room = stage_.items + min(first, kStagedItems);
    if (!__any_sync(kAllLanes, first + wanted > kStagedItems)) return true;
    if (lane_id() == 0) atomicMin(&stage_.first_unused, first);
    const uint32_t slot = warp_reserve(list_.count, wanted);
    room = list_.items + slot;
    return slot + wanted <= list_.capacity;
  }

  JAX_TOPK_DEVICE void flush() const {
    __syncthreads();
    const uint32_t count = min(stage_.count, stage_.first_unused);
    if (threadIdx.x == 0 && count) stage_.first_slot = atomicAdd(list_.count, count);
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      const uint32_t slot = stage_.first_slot + i;
      if (slot < list_.capacity) list_.items[slot] = stage_.items[i];
    }
  }

 private:
  GrowingList list_;
  Storage& stage_;
};

}  // namespace jax_topk
