// The FFI handlers for CUDA, as a Python module.
#include <nanobind/nanobind.h>

#include <string>

#include "device_limits.h"
#include "top_k.h"
#include "top_k_ffi.h"

namespace jax_topk {
namespace {

// Calls `enqueue(stream, limits)`, and reports the first launch that failed.
template <typename Enqueue>
ffi::Error on_device(cudaStream_t handle, Enqueue enqueue) {
  DeviceLimits limits;
  if (const cudaError_t error = current_device_limits(limits)) {
    return ffi::Error::Internal(std::string("jax_topk cannot use this GPU: ") +
                                cudaGetErrorString(error) +
                                ". Reinstall it with an nvcc that suits the GPU and its driver.");
  }
  Stream stream(handle, limits.shared_bytes);
  if (ffi::Error error = enqueue(stream, limits); error.failure()) return error;
  if (stream.error()) return ffi::Error::Internal(std::string("jax_topk: ") + stream.error());
  return ffi::Error::Success();
}

ffi::Error run_top_k(cudaStream_t handle, const TopKProblem& problem, int32_t family) {
  return on_device(handle, [&](Stream& stream, const DeviceLimits& limits) {
    const auto plan = plan_top_k(problem, limits, static_cast<KernelFamily>(family));
    if (!plan) return ffi::Error::InvalidArgument("top_k: no kernel for this shape and workspace");
    launch_top_k(stream, problem, *plan);
    return ffi::Error::Success();
  });
}

auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

XLA_FFI_DEFINE_HANDLER(kTopK, (decode_top_k<cudaStream_t, run_top_k>), bind_top_k(bind_stream()),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_topk

NB_MODULE(_cuda, module) {
  module.def("handlers", [] {
    nanobind::dict handlers;
    handlers["jax_topk_top_k"] = nanobind::capsule(reinterpret_cast<void*>(jax_topk::kTopK));
    return handlers;
  });
  module.attr("description") = JAX_TOPK_DESCRIPTION;
}
