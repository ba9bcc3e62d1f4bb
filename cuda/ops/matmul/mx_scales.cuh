// The scales of a consumer thread's four columns of MX weights. Their rows are not aligned, so the
// copy engine cannot bring them.
#pragma once

#include "ops/matmul/product_tile.cuh"

namespace jax_topk {

// Four lanes share those columns, and each loads the two scales of one step in four.
//
// Decoded elements are 2^kShortfall too small, which their factors make up for. A scale too large
// for that leaves the rest to a second factor; weights seldom have one.
template <int kShortfall>
class MxScales {
 public:
  JAX_TOPK_DEVICE MxScales(const ProductArguments& problem, const Tile& tile, int first_panel)
      : steps_(tile.steps) {
#pragma unroll
    for (int p = 0; p < kOwnPanels; ++p) {
      // Past the last column, any will do.
      const int32_t column = column_of(problem, tile, first_panel + p) + column_in_panel();
      const bool has_both = column + 8 < problem.columns;
      const int64_t row = int64_t{tile.group} * problem.columns + min(column, problem.columns - 1);
      rows_[p] = problem.scales[matrix_of(problem, p)].at<uint16_t>(tile.rows.entry) + row * steps_;
      to_second_[p] = has_both ? 8 * steps_ : 0;
    }
    load(0);
  }

  JAX_TOPK_DEVICE void begin_step(int32_t step) {
    if (step % kLanes) return;
    bool is_large = false;
#pragma unroll
    for (int i = 0; i < 2 * kOwnPanels; ++i) {
      const uint32_t exponents = __byte_perm(loaded_[i], 0, 0x4140) + kShortfall * kBoth;
      const uint32_t kept = __vminu2(exponents, kMaxExponent * kBoth);
      // Only a mantissa bit can stand for 2^-127.
      factors_[i] = kShortfall ? kept << 7 : __vmaxu2(kept << 7, 0x40 * kBoth);
      excess_[i] = exponents - kept;
      is_large |= excess_[i] != 0;
    }
    has_second_factors_ = __any_sync(kAllLanes, is_large);
    load(step + kLanes);
  }

  // For column `i` of the four, and the step's two blocks, as bfloat16.
  JAX_TOPK_DEVICE uint32_t factors(int i, int32_t step) const {
    return __shfl_sync(kAllLanes, factors_[i], step, kLanes);
  }

  JAX_TOPK_DEVICE bool has_second_factors() const { return has_second_factors_; }

  JAX_TOPK_DEVICE uint32_t second_factors(int i, int32_t step) const {
    const uint32_t excess = __shfl_sync(kAllLanes, excess_[i], step, kLanes);
    const uint32_t nan = __vcmpeq2(excess, (kShortfall + 1) * kBoth);
    return (excess + 127 * kBoth) << 7 | nan;
  }

 private:
  static constexpr int kLanes = 4;
  static constexpr uint32_t kBoth = 0x10001, kMaxExponent = 254;

  JAX_TOPK_DEVICE void load(int32_t first_step) {
    const int32_t step = min<int32_t>(first_step + lane_id() % kLanes, steps_ - 1);
#pragma unroll
    for (int i = 0; i < 2 * kOwnPanels; ++i) {
      loaded_[i] = __ldg(rows_[i / 2] + i % 2 * to_second_[i / 2] + step);
    }
  }

  int32_t steps_;
  const uint16_t* rows_[kOwnPanels];
  int32_t to_second_[kOwnPanels];
  uint32_t loaded_[2 * kOwnPanels];
  // Left unset, these would hold registers for good.
  uint32_t factors_[2 * kOwnPanels] = {}, excess_[2 * kOwnPanels] = {};
  bool has_second_factors_ = false;
};

}  // namespace jax_topk
