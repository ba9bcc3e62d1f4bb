// Words: what ranks entries, ties included.
#pragma once

#include "common/portable.h"

namespace jax_topk {

// A key above a position. The words of a row all differ, and the smaller is the better.
using Word = uint64_t;
constexpr Word kWorstWord = ~Word{0};  // No entry has it.

JAX_TOPK_SHARED Word make_word(uint32_t high, uint32_t low) { return Word{high} << 32 | low; }
JAX_TOPK_SHARED uint32_t high_half(Word word) { return static_cast<uint32_t>(word >> 32); }
JAX_TOPK_SHARED uint32_t low_half(Word word) { return static_cast<uint32_t>(word); }

}  // namespace jax_topk
