// The FFI handler of reduce_grouped's gradients.
#pragma once

#include "arch/ffi.h"
#include "ops/reduce/reduce.h"

namespace jax_topk {

// `[stack, height, width]`, or with 1 for the stack.
inline std::optional<StackedOperand> stacked_operand(const ffi::AnyBuffer& buffer,
                                                     std::optional<ElementType> type, size_t stack,
                                                     int64_t height, int64_t width) {
  const size_t count = buffer.element_count(), each = height * width;
  if (!type || (count != each && count != stack * each)) return std::nullopt;
  return StackedOperand{buffer.untyped_data(), count == each ? 0 : int64_t(each), *type};
}

// The shapes are in reduce.h. An array that is absent or not wanted is empty, but for x: then only
// its stack is. The workspace is [stack, bytes], and empty with dx.
inline ffi::Error run_reduce_gradients(cudaStream_t handle, ffi::AnyBuffer x,
                                       ffi::AnyBuffer indices, ffi::AnyBuffer weights,
                                       ffi::AnyBuffer dy, ffi::Result<ffi::AnyBuffer> dx,
                                       ffi::Result<ffi::AnyBuffer> dweights,
                                       ffi::ResultBufferR2<ffi::U8> workspace) {
  const auto refusal = [] { return mismatch("reduce_grouped's gradients"); };
  if (x.dimensions().size() != 3 || indices.dimensions().size() != 3) return refusal();
  const int64_t stack = workspace->dimensions()[0], rows = x.dimensions()[1],
                columns = x.dimensions()[2], tokens = indices.dimensions()[1],
                choices = indices.dimensions()[2], slots = tokens * choices;
  const bool wants_x = dx->element_count(), wants_weights = dweights->element_count();
  const auto x_type = float_type_of(x), weights_type = float_type_of(weights);
  const auto operand = [&](const auto& buffer, auto type, bool is_read, auto... sizes) {
    if (!is_read && type) return std::optional(StackedOperand{nullptr, 0, *type});
    return stacked_operand(buffer, type, stack, sizes...);
  };
  const auto xs = operand(x, x_type, wants_weights, rows, columns);
  const auto named = operand(indices, std::optional(ElementType::kInt32), true, tokens, choices);
  const auto factors = operand(weights, weights_type, weights.element_count(), tokens, choices);
  const auto dys = operand(dy, float_type_of(dy), true, tokens, columns);
  if (!xs || !named || !factors || !dys || indices.element_type() != ffi::S32 ||
      wants_x + wants_weights == 0 || slots < 1 || rows > INT32_MAX || columns < 1 ||
      columns > kMaxReduceColumns || stack * slots > INT32_MAX) {
    return refusal();
  }
  if (wants_x &&
      (slots > kMaxSummedSlots || rows > kMaxSummedRows || tokens * columns > kMaxSummedDyEntries ||
       int64_t(dx->size_bytes()) != stack * rows * columns * bytes_of(*x_type) ||
       last_dimension(*workspace) != reduce_workspace_bytes(slots))) {
    return refusal();
  }
  if (wants_weights && int64_t(dweights->size_bytes()) != stack * slots * bytes_of(*weights_type))
    return refusal();
  ReduceProblem problem{uint32_t(stack),  uint32_t(rows),    uint32_t(columns),
                        uint32_t(tokens), uint32_t(choices), *xs,
                        *named,           *factors,          *dys};
  if (wants_x) problem.dx = dx->untyped_data(), problem.workspace = workspace->typed_data();
  if (wants_weights) problem.dweights = dweights->untyped_data();
  return on_device(handle, launch_reduce_gradients, problem);
}

JAX_TOPK_HANDLER(kReduceGradients, run_reduce_gradients);

}  // namespace jax_topk
