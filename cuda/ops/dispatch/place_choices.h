// Each choice's place in the order of the experts: a stable counting sort.
#pragma once

#include "ops/dispatch/dispatch.h"

namespace jax_topk {

// Fills the problem's `starts`, and its `places` for the choices that are in range.
void launch_place_choices(Stream& stream, const DispatchProblem& problem,
                          const DeviceLimits& device);

}  // namespace jax_topk
