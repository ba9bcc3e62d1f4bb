// From XLA's buffers to the kernels' types.
#pragma once

#include <optional>

#include "keys.h"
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

}  // namespace jax_topk
