// From XLA's buffers to the kernels' types.
#pragma once

#include <optional>
#include <type_traits>

#include "common/top_k_problem.h"
#include "xla/ffi/api/ffi.h"

namespace jax_topk {

namespace ffi = xla::ffi;

template <typename First, typename... Rest, typename Binding>
auto bind_parameters(Binding&& binding, const char* const* names) {
  if constexpr (sizeof...(Rest) > 0) {
    return bind_parameters<Rest...>(bind_parameters<First>(std::move(binding), names),
                                    names + std::is_arithmetic_v<First>);
  } else if constexpr (std::is_arithmetic_v<First>) {
    return std::move(binding).template Attr<First>(*names);
  } else if constexpr (std::is_same_v<First, ffi::RemainingArgs>) {
    return std::move(binding).RemainingArgs();
  } else if constexpr (std::is_same_v<First, ffi::RemainingRets>) {
    return std::move(binding).RemainingRets();
  } else if constexpr (std::is_void_v<typename ffi::RetBinding<First>::Ret>) {
    return std::move(binding).template Arg<First>();
  } else {
    return std::move(binding).template Ret<typename ffi::RetBinding<First>::Ret>();
  }
}

// A handler's FFI signature is its parameters. Numbers are attributes, and take `names` in turn.
// XLA's own `BindTo` knows no variadic operands.
template <typename Context, typename Handle, typename... Parameters>
auto binding_of(ffi::Error (*)(Handle, Parameters...), std::initializer_list<const char*> names) {
  return bind_parameters<Parameters...>(ffi::Ffi::Bind().Ctx<Context>(), names.begin());
}

inline std::optional<ElementType> element_type_of(ffi::DataType type) {
  if (type == ffi::F32) return ElementType::kFloat32;
  if (type == ffi::BF16) return ElementType::kBfloat16;
  if (type == ffi::F16) return ElementType::kFloat16;
  if (type == ffi::S32) return ElementType::kInt32;
  if (type == ffi::U32) return ElementType::kUint32;
  return std::nullopt;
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

inline ffi::Error mismatch(const std::string& operation) {
  return ffi::Error::InvalidArgument(operation + ": the operands do not match the results");
}

// The operand's whole rows, one for each row of `result`, which is not empty.
template <typename Buffer>
std::optional<TopKProblem> rows_of(const ffi::AnyBuffer& operand, const Buffer& result,
                                   std::optional<ElementType> type, bool largest) {
  const int64_t n = last_dimension(operand), rows = result.element_count() / last_dimension(result);
  const auto shared_rows = shared_rows_of(operand, result);
  if (!type || !shared_rows || n > INT32_MAX) return std::nullopt;
  TopKShape shape{rows, static_cast<int32_t>(n), static_cast<int32_t>(n), bytes_of(*type)};
  shape.shared_rows = *shared_rows;
  return TopKProblem{shape, make_codec(*type, largest), operand.untyped_data()};
}

}  // namespace jax_topk
