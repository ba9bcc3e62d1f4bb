// One call of merge_top_k, as every kernel sees it.
#pragma once

#include "common/key_index.h"
#include "common/top_k_problem.h"

namespace jax_topk {

// The limits of the FFI target: rows up to the first need no workspace. The second is the most that
// a grid can sort with a T4's shared memory, so a saved program runs on every GPU.
constexpr int32_t kMaxMergedWithoutWorkspace = 2048, kMaxMergedEntries = 1 << 22;

// A row's items, and the splitters of a sort. jax_topk/_select/merge has its twin.
constexpr int64_t merge_workspace_items(int64_t n) {
  return n <= kMaxMergedWithoutWorkspace ? 0 : n + n / 512 + 2;
}

struct Selection {
  const void* values;
  const int32_t* indices;
  int32_t width;
};

// `result` gives the rows, the codec, the results and the workspace. Its n is both widths together,
// which its k may exceed.
struct MergeProblem {
  TopKProblem result;
  Selection a, b;

  // The worst item for padding. Items may repeat.
  template <typename Bits>
  JAX_TOPK_HOST_DEVICE KeyIndex item(int64_t row, int32_t place) const {
    const bool is_b = place >= a.width;
    const int64_t at = is_b ? row * b.width + (place - a.width) : row * a.width + place;
    const int32_t index = (is_b ? b.indices : a.indices)[at];
    const Bits bits = static_cast<const Bits*>(is_b ? b.values : a.values)[at];
    // With a choice here, the value would be loaded only once the index had arrived.
    return make_item(result.codec.key<Bits>(bits), index) | static_cast<KeyIndex>(index >> 31);
  }

  template <typename Bits>
  JAX_TOPK_HOST_DEVICE void write(int64_t row, uint32_t place, KeyIndex item) const {
    const uint32_t bits =
        item == kWorstItem ? result.codec.padding : result.codec.bits<Bits>(key_of(item));
    result.write<Bits>(row * result.k + place, bits, index_of(item));
  }

  JAX_TOPK_HOST_DEVICE KeyIndex* workspace(int64_t row) const {
    return reinterpret_cast<KeyIndex*>(result.workspace + row * result.workspace_bytes);
  }
};

}  // namespace jax_topk
