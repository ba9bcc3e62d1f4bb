// What a warpgroup does with its sums of a grouped product: the bias, the activation, the stores.
#pragma once

#include "arch/floats.cuh"
#include "ops/matmul/product_tile.cuh"

namespace jax_topk {

// A thread's four columns. They are loaded ahead of the products, which hide that.
class TileBias {
 public:
  JAX_TOPK_DEVICE TileBias(const ProductArguments& problem, const Tile& tile, int first_panel)
      : problem_(problem), is_present_(problem.bias[0].data && tile.steps > 0) {
    if (!is_present_) return;
#pragma unroll
    for (int i = 0; i < 2 * kOwnPanels; ++i) {
      const int panel = first_panel + i / 2;
      const int32_t column = column_of(problem, tile, panel) + column_in_panel() + i % 2 * 8;
      if (column >= problem.columns) continue;
      const Stacked& bias = problem.bias[matrix_of(problem, panel)];
      const int64_t place = int64_t{tile.group} * problem.columns + column;
      bits_[i] = problem.bias_in_float32 ? __ldg(bias.at<uint32_t>(tile.rows.entry) + place)
                                         : __ldg(bias.at<uint16_t>(tile.rows.entry) + place);
    }
  }

  template <int kRows>
  JAX_TOPK_DEVICE void add_to(OwnSums& sums) const {
    if (!is_present_) return;
#pragma unroll
    for (int i = 0; i < 2 * kOwnPanels; ++i) {
      const float bias = problem_.bias_in_float32 ? __uint_as_float(bits_[i])
                                                  : to_float<uint16_t>(bits_[i], problem_.type);
#pragma unroll
      for (int j = 0; j < kRows / 4; ++j) sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] += bias;
    }
  }

 private:
  const ProductArguments& problem_;
  bool is_present_;
  uint32_t bits_[2 * kOwnPanels] = {};
};

// jax_topk/_moe/reduce/triton_swiglu.py must give the same bits.
JAX_TOPK_DEVICE float swiglu(float gate, float linear, Swiglu settings) {
  gate = min_keeping_nan(gate, settings.limit);
  linear = max_keeping_nan(min_keeping_nan(linear, settings.limit), -settings.limit);
  const float opening = quick_reciprocal(1 + quick_exp2(gate * (settings.alpha * -kLog2OfE)));
  return gate * opening * (linear + settings.bias);
}

template <typename Element>
JAX_TOPK_DEVICE uint32_t swiglu_pair(uint32_t gates, uint32_t linears, Swiglu settings) {
  const float2 gate = widen_pair<Element>(gates), linear = widen_pair<Element>(linears);
  return round_pair<Element>(swiglu(gate.x, linear.x, settings),
                             swiglu(gate.y, linear.y, settings));
}

// For alternating columns, from the lane's pairs in a warp's first eight columns and in its second.
// A gate and its linear part are four lanes apart. One of those lanes takes the first eight columns
// and one the second; then the eight results are put in order.
template <typename Element>
JAX_TOPK_DEVICE uint32_t interleaved_pair(uint32_t first, uint32_t second, Swiglu settings) {
  const uint32_t column = lane_id() / 4, owner = column % 4 * 2 + column / 4;
  const bool has_gates = column % 2 == 0;
  const uint32_t other = __shfl_xor_sync(kAllLanes, has_gates ? second : first, 4);
  const uint32_t own =
      swiglu_pair<Element>(has_gates ? first : other, has_gates ? other : second, settings);
  return __shfl_sync(kAllLanes, own, 4 * owner + lane_id() % 4);
}

// The activation takes the rounded sums, as the backward pass will.
template <typename Element>
JAX_TOPK_DEVICE void write_tile(const ProductArguments& problem, const Tile& tile, int first,
                                const Pairs (&pairs)[kOwnPanels], TileWriter& writer) {
  if (problem.sums[0].data) {
#pragma unroll
    for (int p = 0; p < kOwnPanels; ++p) {
      writer.write(problem.sum_boxes[matrix_of(problem, p)], tile.rows,
                   column_of(problem, tile, first + p), pairs[p]);
    }
  }
  if (!problem.activated.data) return;
  const OutgoingRows& to = problem.activated_boxes;
  if (problem.is_paired) {
    writer.write(to, tile.rows, column_of(problem, tile, first), false, [&](int i) {
      return swiglu_pair<Element>(pairs[0][i], pairs[1][i], problem.swiglu);
    });
  } else {
    writer.write(to, tile.rows, column_of(problem, tile, first) / 2, true, [&](int i) {
      const uint32_t* both = pairs[i % 2] + i / 2 * 2;
      return interleaved_pair<Element>(both[0], both[1], problem.swiglu);
    });
  }
}

}  // namespace jax_topk
