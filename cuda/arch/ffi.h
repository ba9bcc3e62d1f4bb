// What every FFI handler needs.
#pragma once

#include "arch/device_limits.h"
#include "arch/stream.h"
#include "common/ffi_types.h"

// Takes the attributes' names. No handler waits for the host or allocates, so command buffers can
// capture them all.
#define JAX_TOPK_HANDLER(name, function, ...)                                                    \
  XLA_FFI_DEFINE_HANDLER(name, function,                                                         \
                         binding_of<ffi::PlatformStream<cudaStream_t>>(function, {__VA_ARGS__}), \
                         {ffi::Traits::kCmdBufferCompatible})

namespace jax_topk {

// Calls `launch(stream, arguments..., limits)`, and reports the first launch that failed.
template <typename Launch, typename... Arguments>
ffi::Error on_device(cudaStream_t handle, Launch launch, const Arguments&... arguments) {
  DeviceLimits limits;
  if (const char* error = current_device_limits(limits)) {
    return ffi::Error::Internal(std::string("jax_topk cannot use this GPU: ") + error +
                                ". Reinstall it with an nvcc that suits the GPU and its driver.");
  }
  Stream stream(handle, limits.shared_bytes);
  launch(stream, arguments..., limits);
  if (stream.refusal()) return ffi::Error::InvalidArgument(stream.refusal());
  if (stream.error()) return ffi::Error::Internal(std::string("jax_topk: ") + stream.error());
  return ffi::Error::Success();
}

inline std::optional<ElementType> float_type_of(const ffi::AnyBuffer& buffer) {
  const auto type = element_type_of(buffer.element_type());
  return type == ElementType::kInt32 || type == ElementType::kUint32 ? std::nullopt : type;
}

}  // namespace jax_topk
