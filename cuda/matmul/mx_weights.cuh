// MX weights reach shared memory as they are stored. The consumers decode them straight into the
// registers that the tensor cores read: each while the other's products run.
#pragma once

#include "matmul/product_tile.cuh"

namespace jax_topk {

// The scales of a thread's four columns. Their rows are not aligned, so the copy engine cannot
// bring them. Four lanes share those columns, and each loads the two scales of one step in four.
class MxScales {
 public:
  JAX_TOPK_DEVICE MxScales(const ProductArguments& problem, const Tile& tile, int first_panel)
      : steps_(tile.steps) {
#pragma unroll
    for (int p = 0; p < kOwnPanels; ++p) {
      // Past the last column, any will do.
      const int32_t column = column_of(problem, tile, first_panel + p) + column_in_panel();
      const bool has_both = column + 8 < problem.columns;
      const int64_t row =
          int64_t{tile.group} * problem.columns + lesser(column, problem.columns - 1);
      rows_[p] = problem.scales[matrix_of(problem, p)].at<uint16_t>(tile.rows.entry) + row * steps_;
      to_second_[p] = has_both ? 8 * steps_ : 0;
    }
    load(0);
  }

  JAX_TOPK_DEVICE void begin_step(int32_t step) {
    if (step % kLanes) return;
#pragma unroll
    for (int i = 0; i < 2 * kOwnPanels; ++i) {
      factors_[i] = to_bfloat16(loaded_[i] & 0xFF) | to_bfloat16(loaded_[i] >> 8) << 16;
    }
    load(step + kLanes);
  }

  // The step's two scales as bfloat16.
  JAX_TOPK_DEVICE uint32_t factors(int panel, int second, int32_t step) const {
    return __shfl_sync(kAllLanes, factors_[2 * panel + second], step, kLanes);
  }

 private:
  static constexpr int kLanes = 4;

  // Shifting alone would make 2^-127 zero and NaN infinity. One mantissa bit mends both.
  JAX_TOPK_DEVICE static uint32_t to_bfloat16(uint32_t scale) {
    return scale << 7 | (scale == 0 || scale == 255 ? 0x40 : 0);
  }

  JAX_TOPK_DEVICE void load(int32_t first_step) {
    const int32_t step = lesser<int32_t>(first_step + lane_id() % kLanes, steps_ - 1);
#pragma unroll
    for (int i = 0; i < 2 * kOwnPanels; ++i) {
      loaded_[i] = __ldg(rows_[i / 2] + i % 2 * to_second_[i / 2] + step);
    }
  }

  int32_t steps_;
  const uint16_t* rows_[kOwnPanels];
  int32_t to_second_[kOwnPanels];
  uint32_t loaded_[2 * kOwnPanels];
  uint32_t factors_[2 * kOwnPanels] = {};  // Left unset, they would hold registers for good.
};

// Of a block of 32, lane 4r + c needs pairs c, c + 4, c + 8 and c + 12. Each function gives them as
// bfloat16, unscaled, from one row of a panel.

// One multiplication copies each code to two places: its sign to a bfloat16's, and the rest to the
// foot of the exponent. That is the value, subnormals too, but for the exponent's bias.
JAX_TOPK_DEVICE void decode_e2m1(const unsigned char* panel, uint32_t row, int block,
                                 uint32_t (&pairs)[4]) {
  constexpr uint32_t kTwoTo126 = 0x7E807E80;
  const unsigned char* codes = panel + swizzled<32>(row, block) + lane_id() % 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t spread = codes[4 * i] * 0x1001u & 0x000F000F;
    pairs[i] = multiply_bfloat16_pairs(spread * (1 << 12 | 1 << 6) & 0x81C081C0, kTwoTo126);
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
    const float2 values = widen_pair<__half>(halves);
    pairs[i] = round_pair<__nv_bfloat16>(values.x, values.y);
  }
}

// A thread's part of a panel, as the products take it.
template <int kBits>
JAX_TOPK_DEVICE void decode_panel(const unsigned char* panel, const uint32_t (&factors)[2],
                                  WeightFormat format, uint32_t (&weights)[kSlices][4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int block = i / 2, second = i % 2;
    uint32_t pairs[4];
    if constexpr (kBits == 4) {
      decode_e2m1(panel, column_in_panel() + 8 * second, block, pairs);
    } else {
      decode_float8(panel, column_in_panel() + 8 * second, block, format, pairs);
    }
    const uint32_t factor = __byte_perm(factors[second], 0, block ? 0x3232 : 0x1010);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      weights[2 * block + j / 2][j % 2 * 2 + second] = multiply_bfloat16_pairs(pairs[j], factor);
    }
  }
}

// As `multiply_steps`.
template <int kRows, int kBits>
JAX_TOPK_DEVICE void decode_and_multiply(const ProductArguments& problem, const Tile& tile,
                                         Ring<kBits>& ring, OwnSums& sums) {
  MxScales scales(problem, tile, ring.first_panel());
  int32_t step = 0;
#pragma unroll 1
  do {
    scales.begin_step(step);
    ring.wait_until_filled();
    const SharedOperand<false> left(ring.left());
    uint32_t weights[kOwnPanels][kSlices][4];
#pragma unroll
    for (int p = 0; p < kOwnPanels; ++p) {
      decode_panel<kBits>(ring.stage().right[ring.first_panel() + p],
                          {scales.factors(p, 0, step), scales.factors(p, 1, step)}, problem.format,
                          weights[p]);
    }
    begin_products();
#pragma unroll
    for (int i = 0; i < kSlices * kOwnPanels; ++i) {
      const int panel = i % kOwnPanels, slice = i / kOwnPanels;
      start_product<kRows>(sums[panel], weights[panel][slice], left.slice(slice));
    }
    commit_products();
    wait_for_products<0>();
    ring.release();
    ring.advance();
  } while (++step < tile.steps);
  pin(sums[0]), pin(sums[1]);
}

}  // namespace jax_topk
