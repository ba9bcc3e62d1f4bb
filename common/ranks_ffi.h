// The FFI signature of max_over_ranks. Saved programs name it, so it is fixed:
//
//   operand     x, of any rank
//   results     values and int32 ranks, or one float32 array of pairs
//   attributes  axis (int32)
#pragma once

#include "common/ffi_types.h"
#include "common/ranks_problem.h"

namespace jax_topk {

// Calls `run(context, problem)` unless there is nothing to do.
template <typename Context, ffi::Error (*run)(Context, const RanksProblem&)>
ffi::Error decode_ranks(Context context, ffi::AnyBuffer x, ffi::RemainingRets results,
                        int32_t axis) {
  const auto type = element_type_of(x.element_type());
  const auto sizes = x.dimensions();
  const bool is_stacked = results.size() == 1;
  auto values = results.get<ffi::AnyBuffer>(0);
  auto last = results.get<ffi::AnyBuffer>(is_stacked ? 0 : 1);
  if (!type || axis < 0 || static_cast<size_t>(axis) >= sizes.size() || sizes[axis] < 1 ||
      !values.has_value() || !last.has_value()) {
    return ffi::Error::InvalidArgument("max_over_ranks: no kernel for this operand");
  }
  if (x.element_count() == 0) return ffi::Error::Success();
  int64_t outer = 1;
  for (int32_t i = 0; i < axis; ++i) outer *= sizes[i];
  const size_t count = x.element_count() / sizes[axis];
  if ((*values)->size_bytes() != count * (is_stacked ? 8 : bytes_of(*type)) ||
      (*last)->size_bytes() != count * (is_stacked ? 8 : 4)) {
    return mismatch("max_over_ranks");
  }
  RanksProblem problem{outer, static_cast<int64_t>(count) / outer, int32_t(sizes[axis]), *type};
  problem.x = x.untyped_data(), problem.values = (*values)->untyped_data();
  if (!is_stacked) problem.winners = static_cast<int32_t*>((*last)->untyped_data());
  return run(context, problem);
}

}  // namespace jax_topk
