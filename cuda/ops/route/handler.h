// The FFI handler of route.
#pragma once

#include "arch/ffi.h"
#include "ops/route/route.h"

namespace jax_topk {

inline bool has_kernel(const RouteSettings& settings) {
  const auto& [experts, k, score, groups, top_groups, sums_top_two, normalize, scale] = settings;
  if (k > min(experts, kRouteMaxK) || experts > kRouteMaxExperts) return false;
  return groups == 0 ||
         (groups > 0 && experts % groups == 0 && int64_t{top_groups} * (experts / groups) >= k);
}

// `optional_bias` is nothing, or float32 [experts], or float32 shaped like the logits.
inline ffi::Error run_route(cudaStream_t handle, ffi::AnyBuffer logits,
                            ffi::RemainingArgs optional_bias, ffi::ResultBuffer<ffi::F32> weights,
                            ffi::ResultBuffer<ffi::S32> chosen, int32_t score, int32_t groups,
                            int32_t top_groups, bool sums_top_two, bool normalize, float scale) {
  if (chosen->element_count() == 0) return ffi::Error::Success();
  const int32_t experts = last_dimension(logits), k = last_dimension(*chosen);
  const auto kind = static_cast<RouterScore>(score);
  RouteProblem problem{{experts, k, kind, groups, top_groups, sums_top_two, normalize, scale}};
  const auto type = float_type_of(logits);
  const size_t rows = chosen->element_count() / k;
  if (!type || !has_kernel(problem) || logits.element_count() != rows * experts ||
      weights->element_count() != chosen->element_count()) {
    return mismatch("route");
  }
  problem.rows = rows, problem.type = *type, problem.logits = logits.untyped_data();
  problem.weights = weights->typed_data(), problem.chosen = chosen->typed_data();
  if (!optional_bias.empty()) {
    auto bias = optional_bias.get<ffi::Buffer<ffi::F32>>(0);
    const int64_t count = bias.has_value() ? bias->element_count() : 0;
    if (count != experts && count != problem.rows * experts) return mismatch("route");
    problem.bias = bias->typed_data();
    problem.bias_stride = count == experts ? 0 : experts;
  }
  return on_device(handle, launch_route, problem);
}

JAX_TOPK_HANDLER(kRoute, run_route, "score", "groups", "top_groups", "sums_top_two", "normalize",
                 "scale");

}  // namespace jax_topk
