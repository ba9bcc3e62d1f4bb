#pragma once

#include "ops/top_k/sampled/workspace_layout.cuh"
#include "select/filter.cuh"

namespace jax_topk {

constexpr uint32_t kStagedWords = 1024;

// A list in workspace, which a block fills from shared memory at its end. One counter takes an
// atomic every nanosecond or so, and an atomic for each tile would then set the pace.
class StagedList {
 public:
  static constexpr int kSharedBytes = kBlockScratchBytes + 16 + 8 * kStagedWords;

  // A barrier must follow.
  JAX_TOPK_DEVICE explicit StagedList(GrowingList list) : list_(list) {
    if (threadIdx.x == 0) stage().count = 0, stage().first_unused = kStagedWords;
  }

  JAX_TOPK_DEVICE bool reserve(uint32_t wanted, Word*& room) const {
    const uint32_t first = warp_reserve(&stage().count, wanted);
    room = stage().words + lesser(first, kStagedWords);
    if (!__any_sync(kAllLanes, first + wanted > kStagedWords)) return true;
    if (lane_id() == 0) atomicMin(&stage().first_unused, first);
    const uint32_t slot = warp_reserve(list_.count, wanted);
    room = list_.words + slot;
    return slot + wanted <= list_.capacity;
  }

  JAX_TOPK_DEVICE void flush() const {
    __syncthreads();
    const uint32_t count = lesser(stage().count, stage().first_unused);
    if (threadIdx.x == 0 && count) stage().first_slot = atomicAdd(list_.count, count);
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      const uint32_t slot = stage().first_slot + i;
      if (slot < list_.capacity) list_.words[slot] = stage().words[i];
    }
  }

 private:
  struct Stage {
    uint32_t count, first_unused, first_slot;
    Word words[kStagedWords];
  };
  static_assert(kBlockScratchBytes + sizeof(Stage) <= kSharedBytes);

  JAX_TOPK_DEVICE static Stage& stage() {
    return *reinterpret_cast<Stage*>(shared_memory() + kBlockScratchBytes);
  }

  GrowingList list_;
};

}  // namespace jax_topk
