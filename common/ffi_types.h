// From XLA's buffers to the kernels' types.
#pragma once

#include <optional>

#include "common/top_k_problem.h"
#include "xla/ffi/api/ffi.h"

namespace jax_topk {

namespace ffi = xla::ffi;

inline std::optional<ElementType> element_type_of(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return ElementType::kFloat32;
    case ffi::BF16:
      return ElementType::kBfloat16;
    case ffi::F16:
      return ElementType::kFloat16;
    case ffi::S32:
      return ElementType::kInt32;
    case ffi::U32:
      return ElementType::kUint32;
    default:
      return std::nullopt;
  }
}

template <typename Buffer>
int64_t last_dimension(const Buffer& buffer) {
  return buffer.dimensions().size() ? buffer.dimensions().back() : 1;
}

// How the rows of `result`, which is not empty, read those of `operand`. The operand's batch axes
// must be the result's, but that some of the first and some of the last may be 1.
template <typename Buffer>
std::optional<SharedRows> shared_rows_of(const ffi::AnyBuffer& operand, const Buffer& result) {
  const auto own = operand.dimensions(), all = result.dimensions();
  if (own.size() != all.size() || own.size() == 0) return std::nullopt;
  int64_t rows = 1, repeats = 1, total = 1;
  for (size_t axis = 0; axis + 1 < own.size(); ++axis) {
    total *= all[axis];
    if (own[axis] == 1) {
      repeats *= rows > 1 ? all[axis] : 1;
    } else if (own[axis] == all[axis] && repeats == 1) {
      rows *= own[axis];
    } else {
      return std::nullopt;
    }
  }
  if (rows == total) return SharedRows{};
  if (total > INT32_MAX) return std::nullopt;
  return SharedRows{static_cast<uint32_t>(rows), static_cast<uint32_t>(repeats)};
}

}  // namespace jax_topk
