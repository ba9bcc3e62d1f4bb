// The one order of a row's entries, ties included.
#pragma once

#include "common/portable.h"

namespace jax_topk {

// A key above an index. Those of a row all differ, and the smaller is the better. A variable that
// holds one is called an item.
using KeyIndex = uint64_t;
constexpr KeyIndex kWorstItem = ~KeyIndex{0};  // No entry has it.

JAX_TOPK_HOST_DEVICE KeyIndex make_item(uint32_t key, uint32_t index) {
  return KeyIndex{key} << 32 | index;
}
JAX_TOPK_HOST_DEVICE uint32_t key_of(KeyIndex item) { return static_cast<uint32_t>(item >> 32); }
JAX_TOPK_HOST_DEVICE uint32_t index_of(KeyIndex item) { return static_cast<uint32_t>(item); }

// With its index on top, an item sorts by index.
JAX_TOPK_HOST_DEVICE KeyIndex swap_halves(KeyIndex item) {
  return make_item(index_of(item), key_of(item));
}

}  // namespace jax_topk
