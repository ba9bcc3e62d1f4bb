#pragma once

#include <cuda_runtime_api.h>

#include "ops/top_k/plan.cuh"

namespace jax_topk {

// What both the current device and the code loaded on it can do. Asked once for each device.
cudaError_t current_device_limits(DeviceLimits& limits);

}  // namespace jax_topk
