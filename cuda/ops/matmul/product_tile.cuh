// What the producer and the consumers of a grouped product agree on.
#pragma once

#include "ops/matmul/tile_writer.cuh"

namespace jax_topk {

struct ProductArguments : ProductProblem {
  int32_t cluster;
  bool is_paired;  // The right operands are a gate and a linear part.
  int32_t panels;  // Of a tile. With two, only the first consumer's count.
  int32_t tile_width;
  int32_t part_steps, steps;  // Of one product, and of their sum.
  RaggedRows<kMaxTileRows> left_boxes[2];
  GroupMatrices right_boxes[2];  // Of MX weights, their codes as bytes.
  OutgoingRows sum_boxes[2], activated_boxes;
};

// With a pair of matrices for the gate and the linear part, a consumer has a panel of each.
JAX_TOPK_DEVICE int matrix_of(const ProductArguments& problem, int panel) {
  return problem.is_paired ? panel % 2 : 0;
}

JAX_TOPK_DEVICE int32_t column_of(const ProductArguments& problem, const Tile& tile, int panel) {
  return tile.first_column + (problem.is_paired ? panel / 2 : panel) * kPanel;
}

}  // namespace jax_topk
