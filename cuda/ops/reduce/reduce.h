// The host side of reduce_grouped's gradients for narrow rows, and their tuned numbers.
#pragma once

#include "arch/device_limits.h"
#include "arch/stream.h"
#include "common/keys.h"

namespace jax_topk {

struct ReduceTuning {
  // Smaller blocks start sooner, and take longer over a row that many slots name.
  int small_threads = 512, max_slots_for_small_blocks = 8192;
  // More owners finish sooner, until each has a slot for so few of its threads, or they fill the
  // chip.
  int threads_per_slot = 8;
};

constexpr TuningRow<ReduceTuning> kReduceTuning[] = {{90}};  // Measured on an H100.

// For the gradient of x; jax_topk/_moe/reduce/narrow.py has these too. A block has a thread for
// each slot of a tile and for each owner, and two words for each tile.
constexpr int64_t kMaxSummedSlots = 1 << 22, kMaxSummedDyEntries = int64_t{1} << 32;
constexpr int64_t kMaxSummedRows = 1 << 26, kMaxReduceColumns = 4096;

// A filled slot, on its way to its row's owner.
struct alignas(kVectorBytes) DealtSlot {
  uint32_t row, dy_offset;
  float weight;
};

// Of one entry of the stack, so saved programs hold it: the slots, and a word for each owner and
// tile.
constexpr int64_t reduce_workspace_bytes(int64_t slots) {
  return round_up<int64_t>(slots, kMaxBlockThreads) * (sizeof(DealtSlot) + sizeof(uint32_t));
}

struct StackedOperand {
  const void* first;
  int64_t stride;  // In elements; 0 where the stack shares it.
  ElementType type;

  template <typename T>
  JAX_TOPK_HOST_DEVICE const T* entry(uint32_t number) const {
    return static_cast<const T*>(first) + number * stride;
  }
};

// Every array starts with the stack's axis. Either result may be null, and so may the weights.
struct ReduceProblem {
  uint32_t stack, rows, columns, tokens, choices;
  StackedOperand x;        // [rows, columns]
  StackedOperand indices;  // [tokens, choices]; a negative one is a large one here.
  StackedOperand weights;  // [tokens, choices]
  StackedOperand dy;       // [tokens, columns]
  void* dx;                // Like x.
  void* dweights;          // Like the weights.
  unsigned char* workspace;

  JAX_TOPK_HOST_DEVICE uint32_t slots() const { return tokens * choices; }
};

void launch_reduce_gradients(Stream& stream, const ReduceProblem& problem,
                             const DeviceLimits& device);

}  // namespace jax_topk
