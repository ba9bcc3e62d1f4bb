// MX weights reach shared memory as they are stored. The consumers decode them straight into the
// registers that the tensor cores read: each while the other's products run.
#pragma once

#include "ops/matmul/mx_scales.cuh"

namespace jax_topk {

// Of a block of 32, lane 4r + c needs pairs c, c + 4, c + 8 and c + 12. Each function gives them as
// bfloat16, unscaled, from one row of a panel.

// One multiplication copies each code to two places: its sign to a bfloat16's, and the rest to the
// foot of the exponent. That is the value, subnormals too, but for the exponent's bias.
constexpr int kE2m1Shortfall = 126;

JAX_TOPK_DEVICE void decode_e2m1(const unsigned char* panel, uint32_t row, int block,
                                 uint32_t (&pairs)[4]) {
  const unsigned char* codes = panel + swizzled<32>(row, block) + lane_id() % 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t spread = codes[4 * i] * 0x1001u & 0x000F000F;
    pairs[i] = spread * (1 << 12 | 1 << 6) & 0x81C081C0;
  }
}

JAX_TOPK_DEVICE void decode_float8(const unsigned char* panel, uint32_t row, int block,
                                   WeightFormat format, uint32_t (&pairs)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto* vector =
        reinterpret_cast<const uint16_t*>(panel + swizzled<64>(row, 2 * block + i / 2));
    const uint16_t codes = vector[i % 2 * 4 + lane_id() % 4];
    const uint32_t halves = format == WeightFormat::kE4m3 ? e4m3_pair_to_float16(codes)
                                                          : permute_bytes(codes, 0, 0x1404);
    const float2 values = widen_pair<Float16>(halves);
    pairs[i] = round_pair<Bfloat16>(values.x, values.y);
  }
}

// A thread's part of a stage, as the products take it.
struct Fragments {
  uint32_t pairs[kOwnPanels][kSlices][4];

  // Column `i` of the thread's four, and pair `j` of the four that it has of a block.
  JAX_TOPK_DEVICE uint32_t& at(int i, int block, int j) {
    return pairs[i / 2][2 * block + j / 2][j % 2 * 2 + i % 2];
  }

  template <int kBits>
  JAX_TOPK_DEVICE void decode(const Ring<kBits>& ring, WeightFormat format) {
#pragma unroll
    for (int number = 0; number < 4 * kOwnPanels; ++number) {
      const int i = number / 2, block = number % 2;
      const unsigned char* panel = ring.stage().right[ring.first_panel() + i / 2];
      uint32_t decoded[4];
      if constexpr (kBits == 4) {
        decode_e2m1(panel, column_in_panel() + i % 2 * 8, block, decoded);
      } else {
        decode_float8(panel, column_in_panel() + i % 2 * 8, block, format, decoded);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) at(i, block, j) = decoded[j];
    }
  }

  // `factors(i)` has one for each of column i's two blocks.
  template <typename Factors>
  JAX_TOPK_DEVICE void scale(Factors factors) {
#pragma unroll
    for (int i = 0; i < 2 * kOwnPanels; ++i) {
      const uint32_t both = factors(i);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        uint32_t& pair = at(i, j / 4, j % 4);
        pair = multiply_bfloat16_pairs(pair, __byte_perm(both, 0, j / 4 ? 0x3232 : 0x1010));
      }
    }
  }
};

// As `multiply_steps`.
template <int kRows, int kBits>
JAX_TOPK_DEVICE void decode_and_multiply(const ProductArguments& problem, const Tile& tile,
                                         Ring<kBits>& ring, OwnSums& sums) {
  MxScales<kBits == 4 ? kE2m1Shortfall : 0> scales(problem, tile, ring.first_panel());
  int32_t step = 0;
#pragma unroll 1
  do {
    scales.begin_step(step);
    ring.wait_until_filled();
    const SharedOperand<false> left(ring.left());
    Fragments weights;
    weights.decode(ring, problem.format);
    weights.scale([&](int i) { return scales.factors(i, step); });
    if (scales.has_second_factors()) {
      weights.scale([&](int i) { return scales.second_factors(i, step); });
    }
    begin_products();
#pragma unroll
    for (int i = 0; i < kSlices * kOwnPanels; ++i) {
      const int panel = i % kOwnPanels, slice = i / kOwnPanels;
      start_product<kRows>(sums[panel], weights.pairs[panel][slice], left.slice(slice));
    }
    commit_products();
    wait_for_products<0>();
    ring.release();
    ring.advance();
  } while (++step < tile.steps);
  pin(sums[0]), pin(sums[1]);
}

}  // namespace jax_topk
