// Rows that lie anywhere. The copy engine cannot gather, so the producer's threads do.
#pragma once

#include "ops/matmul/product_tile.cuh"

namespace jax_topk {

// A warp has a third of the tile's rows, and copies four at a time.
class GatheredRows {
 public:
  JAX_TOPK_DEVICE GatheredRows(const ProductProblem& problem, RowRange rows) {
    const int32_t* sources = problem.sources.at<int32_t>(rows.entry) + rows.first;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const bool is_live = threadIdx.x >= 32 && row(i) < rows.count;
      tokens_[i] = is_live ? __ldg(sources + row(i)) : kNoToken;
    }
#pragma unroll
    for (uint32_t& token : tokens_) token = token > INT32_MAX ? kNoToken : token / problem.choices;
  }

  // 64 columns from `first` on. What lies outside the matrix is zero.
  JAX_TOPK_DEVICE void copy(uint32_t box, const ProductProblem& problem, RowRange rows,
                            int32_t first) const {
    if (row(0) >= rows.count) return;
    const int32_t vector = lane_id() % 8, column = first + 8 * vector;
    const uint32_t to[] = {box + swizzled(row(0), vector), box + swizzled(row(1), vector)};
    const auto top = reinterpret_cast<uint64_t>(problem.left[0].at<uint16_t>(rows.entry) + column);
    const uint32_t live_below = column < problem.depth ? problem.tokens : 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (i == 2 && row(i) >= rows.count) return;  // As when decoding.
      copy_vector(to[i % 2] + i / 2 * 8 * kBoxBytes,
                  top + uint64_t{tokens_[i]} * (2u * problem.depth), tokens_[i] < live_below);
    }
  }

 private:
  static constexpr int kOwnRows = kMaxTileRows / (kCopiers / 8);
  static constexpr uint32_t kNoToken = ~0u;

  JAX_TOPK_DEVICE static int32_t row(int i) {
    return ((warp_id() - 1) * kOwnRows + i) * 4 + lane_id() / 8;
  }

  uint32_t tokens_[kOwnRows];
};

}  // namespace jax_topk
