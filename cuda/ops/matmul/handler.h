// The FFI handlers of Hopper's products. Every array starts with vmap's axis, of one entry where
// the stack shares it, and one that is left out is empty. matmul.h has the other axes.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "arch/ffi.h"
#include "ops/matmul/matmul.h"

namespace jax_topk {

// Takes buffers, and remembers whether each had the shape that it should.
class StackReader {
 public:
  explicit StackReader(int64_t stack) : stack_(stack) {}

  Stacked optional(const ffi::AnyBuffer& buffer, ffi::DataType type,
                   std::initializer_list<int64_t> shape) {
    if (buffer.element_count() == 0) return {};
    const auto sizes = buffer.dimensions();
    require(buffer.element_type() == type && (sizes[0] == 1 || sizes[0] == stack_) &&
            std::equal(shape.begin(), shape.end(), sizes.begin() + 1, sizes.end()) &&
            *std::max_element(sizes.begin(), sizes.end()) <= INT32_MAX);
    return {buffer.untyped_data(), sizes[0] == 1 ? 0 : int64_t(buffer.size_bytes()) / sizes[0]};
  }

  Stacked needed(const ffi::AnyBuffer& buffer, ffi::DataType type,
                 std::initializer_list<int64_t> shape) {
    require(buffer.element_count() > 0);
    return optional(buffer, type, shape);
  }

  void require(bool holds) { matches_ &= holds; }
  bool matches() const { return matches_; }

 private:
  int64_t stack_;
  bool matches_ = true;
};

inline int32_t size_of(const ffi::AnyBuffer& buffer, size_t axis) {
  return axis < buffer.dimensions().size() ? static_cast<int32_t>(buffer.dimensions()[axis]) : 0;
}

inline GroupedRows grouped_rows(StackReader& reader, int32_t stack, int32_t rows,
                                const ffi::AnyBuffer& sizes, ffi::DataType type) {
  const int32_t groups = size_of(sizes, 1);
  reader.require((type == ffi::BF16 || type == ffi::F16) &&
                 int64_t{stack} * rows <= kMaxStackedRows);
  return {stack, groups, rows, reader.needed(sizes, ffi::S32, {groups}),
          type == ffi::F16 ? ElementType::kFloat16 : ElementType::kBfloat16};
}

// MX weights come as the bytes of their codes and of their scales.
inline ffi::Error run_grouped_product(
    cudaStream_t handle, ffi::AnyBuffer sizes, ffi::AnyBuffer sources, ffi::AnyBuffer left0,
    ffi::AnyBuffer left1, ffi::AnyBuffer right0, ffi::AnyBuffer right1, ffi::AnyBuffer scales0,
    ffi::AnyBuffer scales1, ffi::AnyBuffer bias0, ffi::AnyBuffer bias1,
    ffi::Result<ffi::AnyBuffer> sums0, ffi::Result<ffi::AnyBuffer> sums1,
    ffi::Result<ffi::AnyBuffer> activated, bool transposed, int32_t format, int32_t choices,
    bool clears_spare_rows, float alpha, float limit, float linear_bias) {
  const ffi::AnyBuffer& result = activated->element_count() ? *activated : *sums0;
  if (result.element_count() == 0) return ffi::Error::Success();
  const ffi::DataType type = left0.element_type();
  StackReader reader(size_of(result, 0));
  ProductProblem p{grouped_rows(reader, size_of(result, 0), size_of(result, 1), sizes, type)};
  p.sources = reader.optional(sources, ffi::S32, {p.rows});
  p.choices = choices;
  p.tokens = p.sources.data ? size_of(left0, 1) : p.rows;
  p.depth = size_of(left0, 2);
  p.columns = size_of(right0, transposed ? 2 : 3);
  p.transposed = transposed;
  p.format = static_cast<WeightFormat>(format);
  p.bias_in_float32 = bias0.element_type() == ffi::F32;
  p.swiglu = {alpha, limit, linear_bias};
  p.clears_spare_rows = clears_spare_rows;

  const bool is_mx = p.format != WeightFormat::kPlain;
  const bool adds_parts = left1.element_count(), is_paired = right1.element_count() && !adds_parts;
  const int64_t stored_depth = p.format == WeightFormat::kE2m1 ? p.depth / 2 : p.depth;
  const ffi::AnyBuffer left[] = {left0, left1}, right[] = {right0, right1};
  const ffi::AnyBuffer scales[] = {scales0, scales1}, bias[] = {bias0, bias1};
  const ffi::AnyBuffer sums[] = {*sums0, *sums1};
  for (int i = 0; i < 1 + (adds_parts || is_paired); ++i) {
    p.right[i] = transposed ? reader.needed(right[i], is_mx ? ffi::U8 : type,
                                            {p.groups, p.columns, stored_depth})
                            : reader.needed(right[i], type, {p.groups, p.depth, p.columns});
    if (is_mx) p.scales[i] = reader.needed(scales[i], ffi::U8, {p.groups, p.columns, p.depth / 32});
    if (i == 0 || adds_parts) p.left[i] = reader.needed(left[i], type, {p.tokens, p.depth});
    if (i == 1 && adds_parts) break;
    if (bias0.element_count()) {
      p.bias[i] =
          reader.needed(bias[i], p.bias_in_float32 ? ffi::F32 : type, {p.groups, p.columns});
    }
    if (sums0->element_count()) p.sums[i] = reader.needed(sums[i], type, {p.rows, p.columns});
  }
  p.activated = reader.optional(*activated, type, {p.rows, is_paired ? p.columns : p.columns / 2});
  reader.require(choices > 0 && !(adds_parts && p.sources.data));
  reader.require(!is_mx || (type == ffi::BF16 && transposed && !adds_parts && p.depth % 64 == 0));
  return reader.matches() ? on_device(handle, launch_product, p) : mismatch("grouped_matmul");
}

inline ffi::Error run_grouped_outer(cudaStream_t handle, ffi::AnyBuffer sizes, ffi::AnyBuffer left,
                                    ffi::AnyBuffer right, ffi::Result<ffi::AnyBuffer> sums) {
  if (sums->element_count() == 0) return ffi::Error::Success();
  const ffi::DataType type = left.element_type();
  StackReader reader(size_of(*sums, 0));
  OuterProblem p{grouped_rows(reader, size_of(*sums, 0), size_of(left, 1), sizes, type)};
  p.left_columns = size_of(left, 2);
  p.right_columns = size_of(right, 2);
  p.left = reader.needed(left, type, {p.rows, p.left_columns});
  p.right = reader.needed(right, type, {p.rows, p.right_columns});
  p.sums = reader.needed(*sums, type, {p.groups, p.left_columns, p.right_columns});
  reader.require(int64_t{p.stack} * p.groups * p.left_columns <= kMaxStackedRows);
  return reader.matches() ? on_device(handle, launch_outer, p) : mismatch("grouped_matmul");
}

inline ffi::Error run_scores(cudaStream_t handle, ffi::AnyBuffer queries, ffi::AnyBuffer keys,
                             ffi::AnyBuffer bias, ffi::AnyBuffer first_query,
                             ffi::AnyBuffer first_key, ffi::Result<ffi::AnyBuffer> scores,
                             ffi::Result<ffi::AnyBuffer> maxima, int32_t chunk_keys,
                             int32_t group) {
  const ffi::AnyBuffer& result = group ? *maxima : *scores;
  const auto type = float_type_of(keys);
  if (!type || chunk_keys <= 0 || !(group == 0 || group == 8 || group == 16 || group == 32))
    return mismatch("top_k_dot");
  StackReader reader(size_of(result, 0));
  ScoreProblem p{size_of(result, 0), size_of(queries, 1), size_of(keys, 1), size_of(keys, 2),
                 *type};
  p.queries = reader.needed(queries, keys.element_type(), {p.all_queries, p.depth});
  p.keys = reader.needed(keys, keys.element_type(), {p.all_keys, p.depth});
  p.bias = reader.optional(bias, ffi::F32, {p.all_keys});
  p.first_query = static_cast<int32_t*>(reader.optional(first_query, ffi::S32, {}).data);
  p.first_key = static_cast<int32_t*>(reader.optional(first_key, ffi::S32, {}).data);
  p.chunk_queries = size_of(result, 1), p.chunk_keys = chunk_keys, p.group = group;
  p.stored_columns = round_up(chunk_keys, kLineScores);
  p.maxima_columns = group ? round_up(chunk_keys, kTileKeys) / group : 0;
  p.scores = reader.optional(*scores, ffi::F32, {p.chunk_queries, p.stored_columns});
  p.maxima = reader.optional(*maxima, ffi::F32, {p.chunk_queries, p.maxima_columns});
  reader.require(result.element_count() > 0 && chunk_keys <= p.all_keys);
  return reader.matches() ? on_device(handle, launch_scores, p) : mismatch("top_k_dot");
}

JAX_TOPK_HANDLER(kGroupedProduct, run_grouped_product, "transposed", "format", "choices",
                 "clears_spare_rows", "alpha", "limit", "linear_bias");
JAX_TOPK_HANDLER(kGroupedOuter, run_grouped_outer);
JAX_TOPK_HANDLER(kScores, run_scores, "chunk_keys", "group");

}  // namespace jax_topk
