// One thread selects from one run of entries.
#pragma once

#include "common/key_index.h"
#include "common/keys.h"
#include "score.h"

namespace jax_topk {

// How many items the buffer of `select_best` must hold.
constexpr int64_t selection_capacity(int64_t k) { return 2 * k + 128; }

// Leaves the best min(k, length) items at the front of `items`, in no order, and returns how many.
// Indices count on from `first_index`. `Bits` is uint16_t, uint32_t or Score.
template <typename Bits>
int64_t select_best(const Bits* entries, int64_t length, int64_t first_index, KeyCodec codec,
                    int64_t k, KeyIndex* items);

// Puts the smallest k of `count` items at the front. What follows them is undefined.
void keep_smallest(KeyIndex* items, int64_t count, int64_t k);

// The same for at least k items. Returns the worst that it kept.
KeyIndex keep_best_to_bound(KeyIndex* items, int64_t count, int64_t k);

void sort_items(KeyIndex* items, int64_t count);

// Keeps the smallest k, and sorts them. Returns how many there are.
int64_t sort_smallest(KeyIndex* items, int64_t count, int64_t k);

}  // namespace jax_topk
