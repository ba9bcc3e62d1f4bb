// Launches kernels on a CUDA stream.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <random>

namespace jax_topk {

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;  // Along x.
  int shared_limit = 0;    // In place of the stream's. A kernel must always be given the same.
};

// Launches kernels in order, and stops at the first error.
class Stream {
 public:
  // `shared_limit` is the same in every call, since threads share a kernel's attributes.
  Stream(cudaStream_t stream, int shared_limit) : stream_(stream), shared_limit_(shared_limit) {}

  template <typename... Parameters>
  void launch(void (*kernel)(Parameters...), LaunchShape shape, Parameters... arguments) {
    if (shape.shared_bytes > 48 << 10) {
      allow(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
            shape.shared_limit ? shape.shared_limit : shared_limit_);
    }
    if (shape.cluster_blocks > 8) allow(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
    cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), size_t(shape.shared_bytes), stream_};
    config.attrs = &cluster, config.numAttrs = shape.cluster_blocks > 1;
    if (error_ == cudaSuccess) error_ = cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  // For tests, which can mislead a sample only if they know where it falls.
  static inline std::atomic<bool> is_seed_fixed{false};

  uint32_t sample_seed() const {
    thread_local std::mt19937 generator{std::random_device{}()};
    return is_seed_fixed ? 0 : generator();
  }

  // For a problem that the kernels do not take.
  void refuse(const char* reason) { refusal_ = reason; }
  const char* refusal() const { return refusal_; }

  // Null if every launch was accepted.
  const char* error() const { return error_ == cudaSuccess ? nullptr : cudaGetErrorString(error_); }

 private:
  template <typename Kernel>
  void allow(Kernel kernel, cudaFuncAttribute attribute, int value) {
    if (error_ == cudaSuccess) error_ = cudaFuncSetAttribute(kernel, attribute, value);
  }

  cudaStream_t stream_;
  int shared_limit_;
  cudaError_t error_ = cudaSuccess;
  const char* refusal_ = nullptr;
};

}  // namespace jax_topk
