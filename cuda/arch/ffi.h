// What every FFI handler needs.
#pragma once

#include "arch/stream.h"

#include <string>

#include "arch/device_limits.h"
#include "common/ffi_types.h"
#include "common/top_k_problem.h"

namespace jax_topk {

inline auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

// Calls `enqueue(stream, limits)`, and reports the first launch that failed.
template <typename Enqueue>
ffi::Error on_device(cudaStream_t handle, Enqueue enqueue) {
  DeviceLimits limits;
  if (const cudaError_t error = current_device_limits(limits)) {
    return ffi::Error::Internal(std::string("jax_topk cannot use this GPU: ") +
                                cudaGetErrorString(error) +
                                ". Reinstall it with an nvcc that suits the GPU and its driver.");
  }
  Stream stream(handle, limits.shared_bytes);
  if (ffi::Error error = enqueue(stream, limits); error.failure()) return error;
  if (stream.error()) return ffi::Error::Internal(std::string("jax_topk: ") + stream.error());
  return ffi::Error::Success();
}

inline ffi::Error mismatch(const std::string& operation) {
  return ffi::Error::InvalidArgument(operation + ": the operands do not match the results");
}

inline std::optional<ElementType> float_type_of(const ffi::AnyBuffer& buffer) {
  const auto type = element_type_of(buffer.element_type());
  return type == ElementType::kInt32 || type == ElementType::kUint32 ? std::nullopt : type;
}

// The operand's whole rows, one for each row of `result`, for a kernel with a block or more for
// each. Neither buffer is empty.
template <typename Buffer>
std::optional<TopKProblem> rows_of(const ffi::AnyBuffer& operand, const Buffer& result,
                                   std::optional<ElementType> type, bool largest) {
  const int64_t n = last_dimension(operand), rows = result.element_count() / last_dimension(result);
  const auto shared_rows = shared_rows_of(operand, result);
  if (!type || !shared_rows || n > INT32_MAX || rows > INT32_MAX) return std::nullopt;
  TopKShape shape{rows, static_cast<int32_t>(n), static_cast<int32_t>(n), bytes_of(*type)};
  shape.shared_rows = *shared_rows;
  return TopKProblem{shape, make_codec(*type, largest), operand.untyped_data()};
}

}  // namespace jax_topk
