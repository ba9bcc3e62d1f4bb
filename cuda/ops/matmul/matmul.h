// Products on Hopper: the experts', which jax_topk/_moe/matmul/problem.py describes, and a
// search's.
#pragma once

#include "arch/device_limits.h"
#include "arch/stream.h"
#include "common/keys.h"

namespace jax_topk {

// Tiles that run at once share rows of both operands in the L2 cache. A band this high makes them
// about a square.
constexpr uint32_t kBandTiles = 16;

// In nanoseconds.
struct ScoreTileTime {
  int step, ending, storing;
};

struct MatmulTuning {
  // A cluster halves the reads of the right operand. It pays once the usual group needs two tiles.
  int min_group_rows_to_cluster = 145;
  // Each entry of a stack has blocks of its own. More waves share the chip more evenly, and start
  // the pipeline more often.
  int stack_waves = 4;
  // Under an odd number of a search's tiles of keys, a cluster leaves a block idle.
  int min_odd_tiles_to_cluster = 9;
  // A search's tiles of 128, 192 and 256 queries.
  ScoreTileTime score_tiles[3] = {{410, 300, 0}, {550, 700, 700}, {690, 700, 2800}};
  // More scores than this would only push the vectors out of the L2 cache.
  int64_t max_cached_score_bytes = 128 << 20;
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

constexpr int kTileKeys = 128;
constexpr int kLineScores = 32;  // In a cache line.

// Of a chunk of the queries and a chunk of the keys. The results are float32 with one zero and one
// NaN. Either may be null, and their spare columns are -inf.
struct ScoreProblem {
  int32_t stack, all_queries, all_keys, depth;
  ElementType type;       // Of both. float32 is multiplied as TF32.
  Stacked queries, keys;  // [all, depth]
  Stacked bias;           // float32 [all_keys]
  int32_t chunk_queries, chunk_keys;
  const int32_t *first_query, *first_key;  // Null for 0.
  Stacked scores;                          // [chunk_queries, stored_columns], in whole cache lines.
  int32_t stored_columns;
  int32_t group;   // 8, 16 or 32 adjacent keys; 0 for no maxima.
  Stacked maxima;  // [chunk_queries, maxima_columns], of whole tiles.
  int32_t maxima_columns;
};

void launch_product(Stream& stream, const ProductProblem& problem, const DeviceLimits& device);
void launch_outer(Stream& stream, const OuterProblem& problem, const DeviceLimits& device);
void launch_scores(Stream& stream, const ScoreProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
