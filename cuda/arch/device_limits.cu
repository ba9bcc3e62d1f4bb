#include "arch/device_limits.h"

#include <cuda_runtime.h>

#include <map>
#include <mutex>

namespace jax_topk {
namespace {

__global__ void probe() {}

// Code built for an older architecture keeps to that one's limits, so that a build for it alone
// takes the same paths on any card.
int shared_limit_of(int architecture) {
  return architecture < 80 ? 64 << 10 : architecture < 90 ? 163 << 10 : INT32_MAX;
}

// For the largest block there is. A partitioned GPU may allow less than its architecture does.
int largest_cluster(int shared_bytes) {
  cudaLaunchConfig_t config{};
  config.gridDim = kMaxClusterBlocks;
  config.blockDim = kMaxBlockThreads;
  config.dynamicSmemBytes = shared_bytes;
  int blocks = 1;
  if (cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes) ||
      cudaFuncSetAttribute(probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) ||
      cudaOccupancyMaxPotentialClusterSize(&blocks, probe, &config)) {
    cudaGetLastError();  // Clusters are optional, so the error is no one else's business.
    return 1;
  }
  return clamp(blocks, 1, kMaxClusterBlocks);
}

cudaError_t query(int device, DeviceLimits& limits) {
  cudaFuncAttributes code;
  if (auto error = cudaFuncGetAttributes(&code, probe)) return error;
  cudaDeviceProp properties;
  if (auto error = cudaGetDeviceProperties(&properties, device)) return error;
  limits.architecture = 10 * properties.major + properties.minor;
  limits.multiprocessors = properties.multiProcessorCount;
  limits.shared_bytes =
      min<int>(properties.sharedMemPerBlockOptin, shared_limit_of(code.ptxVersion));
  limits.cluster_blocks = code.ptxVersion >= 90 ? largest_cluster(limits.shared_bytes) : 1;
  return cudaSuccess;
}

}  // namespace

const char* current_device_limits(DeviceLimits& limits) {
  static std::mutex mutex;
  static std::map<int, DeviceLimits> known;
  int device;
  if (auto error = cudaGetDevice(&device)) return cudaGetErrorString(error);
  const std::lock_guard lock(mutex);
  if (!known.count(device)) {
    if (auto error = query(device, limits)) return cudaGetErrorString(error);
    known[device] = limits;
  }
  limits = known[device];
  return nullptr;
}

}  // namespace jax_topk
