// The blocks that share a row: one, or a cluster. Each writes only its own shared memory, and reads
// the others', which needs a far cheaper fence than writing to them would.
#pragma once

#include "arch/stream.h"
#include "collectives/block.cuh"

namespace jax_topk {

// A launch with a cluster for each row.
struct ClusterPlan {
  int32_t threads, cluster_blocks, shared_bytes;

  LaunchShape launch(int64_t rows) const {
    return {static_cast<unsigned>(rows * cluster_blocks), threads, shared_bytes, cluster_blocks};
  }
};

// The scope of a block that is known at compile time to work alone.
struct Block {
  JAX_TOPK_DEVICE void sync() const { __syncthreads(); }
};

struct Cluster {
  uint32_t block, blocks;  // This one's number, of a power of two.

  JAX_TOPK_DEVICE static Cluster of_block(uint32_t blocks) {
    return {blockIdx.x & (blocks - 1), blocks};
  }
  // Valid until `blocks` is set to 1, which leaves a short row to the leader.
  JAX_TOPK_DEVICE uint32_t row() const { return blockIdx.x >> (__ffs(blocks) - 1); }
  JAX_TOPK_DEVICE bool is_leader() const { return block == 0; }
  JAX_TOPK_DEVICE uint32_t after(uint32_t steps) const { return (block + steps) & (blocks - 1); }

  // A barrier after which every block can read what the others have written.
  JAX_TOPK_DEVICE void sync() const {
    if (blocks == 1) return __syncthreads();
    cluster_arrive();
    cluster_wait();
  }

  // What block `other` has at this place.
  template <typename T>
  JAX_TOPK_DEVICE T read(const T* place, uint32_t other) const {
    return blocks == 1 ? *place : read_from_block(place, other);
  }

  // A block's shared memory goes when it exits, so none may until all have done reading.
  JAX_TOPK_DEVICE void start_leaving() const {
    if (blocks > 1) cluster_arrive();
  }
  JAX_TOPK_DEVICE void finish_leaving() const {
    if (blocks > 1) cluster_wait();
  }
};

}  // namespace jax_topk
