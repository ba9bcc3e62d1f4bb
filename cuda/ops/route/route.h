// The host side of route.
#pragma once

#include "arch/stream.h"
#include "common/keys.h"
#include "select/tuning.h"

namespace jax_topk {

constexpr TuningRow<SelectTuning> kRouteTuning[] = {{90}};  // Measured on an H100.

// The values are part of the FFI signature.
enum class RouterScore : int32_t { kSoftmax = 0, kSigmoid = 1, kSqrtSoftplus = 2, kIdentity = 3 };

constexpr int kRouteMaxExperts = 1024;
constexpr int kRouteMaxK = 128;

struct RouteSettings {
  int32_t experts, k;
  RouterScore score;
  int32_t groups;  // 0 for none.
  int32_t top_groups;
  bool sums_top_two;  // Or else a group's score is its best expert's.
  bool normalize;
  float scale;
};

struct RouteProblem : RouteSettings {
  int64_t rows;
  ElementType type;
  const void* logits;
  const float* bias;    // May be null.
  int32_t bias_stride;  // From row to row: 0 or `experts`.
  float* weights;
  int32_t* chosen;
};

void launch_route(Stream& stream, const RouteProblem& problem, const DeviceLimits& device);

}  // namespace jax_topk
