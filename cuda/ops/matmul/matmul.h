// The experts' products on Hopper. jax_topk/_moe/matmul/problem.py describes them.
#pragma once

#include "arch/device_limits.h"
#include "arch/stream.h"
#include "common/keys.h"

namespace jax_topk {

// Tiles that run at once share rows of both operands in the L2 cache. A band this high makes them
// about a square.
constexpr uint32_t kBandTiles = 16;

struct MatmulTuning {
  // A cluster halves the reads of the right operand. It pays once the usual group needs two tiles.
  int min_group_rows_to_cluster = 145;
  // Each entry of a stack has blocks of its own. More waves share the chip more evenly, and start
  // the pipeline more often.
  int stack_waves = 4;
};

constexpr TuningRow<MatmulTuning> kMatmulTuning[] = {{90}};  // Measured on an H100.

// An array with a leading axis for vmap. Where the stack shares it, that axis has one entry.
struct Stacked {
  void* data = nullptr;  // Null for an array that is left out.
  int64_t stride = 0;    // In bytes; 0 if it is shared.

  template <typename T>
  JAX_TOPK_HOST_DEVICE const T* at(int32_t entry) const {
    return reinterpret_cast<const T*>(static_cast<const char*>(data) + entry * stride);
  }
};

// Over the whole stack. The copy engine's coordinates are int32.
constexpr int64_t kMaxStackedRows = (int64_t{1} << 31) - (1 << 16);

struct GroupedRows {
  int32_t stack, groups, rows;
  Stacked sizes;     // int32 [groups]
  ElementType type;  // bfloat16 or float16.
};

// The values are part of the FFI signature.
enum class WeightFormat : int32_t { kPlain = 0, kE2m1 = 1, kE4m3 = 2, kE5m2 = 3 };

struct Swiglu {
  float alpha, limit, bias;
};

// With two left operands the result is the sum of two products. With one, two right operands are
// the gate and the linear part of the activation.
struct ProductProblem : GroupedRows {
  // With `sources`, row m of the left operand is its row sources[m] / choices, of `tokens`.
  Stacked sources;  // int32 [rows]
  int32_t choices, tokens;
  int32_t depth, columns;
  bool transposed;
  WeightFormat format;
  Stacked left[2];    // [rows, depth]
  Stacked right[2];   // [groups, depth, columns], or transposed [groups, columns, depth]
  Stacked scales[2];  // Of MX weights.
  Stacked bias[2];    // [groups, columns]
  bool bias_in_float32;
  Stacked sums[2];    // [rows, columns]
  Stacked activated;  // [rows, columns], or half as wide from one right operand.
  Swiglu swiglu;
  bool clears_spare_rows;
};

// For each group, the sum of its rows' outer products.
struct OuterProblem : GroupedRows {
  int32_t left_columns, right_columns;
  Stacked left, right;
  Stacked sums;  // [groups, left_columns, right_columns]
};

void launch_product(Stream& stream, const ProductProblem& problem, const DeviceLimits& device);
void launch_outer(Stream& stream, const OuterProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
