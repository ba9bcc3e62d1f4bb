// How the slots are dealt to the blocks that own their rows, through the workspace.
#pragma once

#include "arch/instructions.cuh"
#include "ops/reduce/reduce.h"

namespace jax_topk {

// Where the slots of one tile and owner lie among the tile's.
struct alignas(4) Hand {
  uint16_t first, count;
};

// Each run of as many rows as there are owners gives each of them one. A hash turns every run by
// its own amount, so that neither neighbouring rows nor evenly spaced ones fall to few owners.
struct Deal {
  uint32_t threads;  // Of both launches' blocks, and so the slots of a tile.
  uint32_t owner_bits, tiles;
  int64_t workspace_stride, hands_offset;  // In bytes.

  JAX_TOPK_HOST_DEVICE uint32_t owners() const { return 1u << owner_bits; }
  JAX_TOPK_DEVICE uint32_t run_of(uint32_t row) const { return row >> owner_bits; }
  JAX_TOPK_DEVICE uint32_t owner_of(uint32_t row) const {
    const uint32_t turn = run_of(row) * 0x9E3779B1u >> 16 >> (16 - owner_bits);
    return (row + turn) & (owners() - 1);
  }

  // [tiles, threads], each tile's in order of their owners.
  JAX_TOPK_DEVICE DealtSlot* slots(const ReduceProblem& problem, uint32_t entry) const {
    return reinterpret_cast<DealtSlot*>(problem.workspace + entry * workspace_stride);
  }
  // [tiles, owners]
  JAX_TOPK_DEVICE Hand* hands(const ReduceProblem& problem, uint32_t entry) const {
    return reinterpret_cast<Hand*>(problem.workspace + entry * workspace_stride + hands_offset);
  }
};

// Deals the slots and clears dx, if that is wanted, and makes the weights' gradient, if that is.
void launch_slot_work(Stream& stream, const ReduceProblem& problem, const Deal& deal);

}  // namespace jax_topk
