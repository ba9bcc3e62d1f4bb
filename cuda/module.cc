// The FFI handlers for CUDA, as a Python module. Saved programs hold their names and signatures,
// so neither may change.
#include <nanobind/nanobind.h>

#include <string>

#include "device_limits.h"
#include "group_slots.h"
#include "max_over_ranks.h"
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

// The results are values and int32 ranks, or one float32 array of pairs.
ffi::Error run_max_over_ranks(cudaStream_t handle, ffi::AnyBuffer x, ffi::RemainingRets results,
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
    return ffi::Error::InvalidArgument("max_over_ranks: the operand does not match the results");
  }
  const RanksProblem problem{outer,
                             static_cast<int64_t>(count) / outer,
                             static_cast<int32_t>(sizes[axis]),
                             *type,
                             x.untyped_data(),
                             (*values)->untyped_data(),
                             is_stacked ? nullptr : static_cast<int32_t*>((*last)->untyped_data())};
  return on_device(handle, [&](Stream& stream, const DeviceLimits& limits) {
    launch_max_over_ranks(stream, problem, limits.multiprocessors);
    return ffi::Error::Success();
  });
}

ffi::Error run_group_slots(cudaStream_t handle, ffi::BufferR2<ffi::S32> indices,
                           ffi::ResultBufferR2<ffi::S32> starts,
                           ffi::ResultBufferR2<ffi::S32> slots) {
  const int64_t lists = indices.dimensions()[0];
  if (starts->dimensions()[0] != lists || last_dimension(*starts) < 1 ||
      slots->element_count() != indices.element_count()) {
    return ffi::Error::InvalidArgument("group_slots: the operand does not match the results");
  }
  if (lists == 0) return ffi::Error::Success();
  const SlotsProblem problem{lists,
                             static_cast<uint32_t>(last_dimension(indices)),
                             static_cast<uint32_t>(last_dimension(*starts) - 1),
                             static_cast<const uint32_t*>(indices.untyped_data()),
                             static_cast<uint32_t*>(starts->untyped_data()),
                             static_cast<uint32_t*>(slots->untyped_data())};
  return on_device(handle, [&](Stream& stream, const DeviceLimits& limits) {
    launch_group_slots(stream, problem, limits);
    return ffi::Error::Success();
  });
}

auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

XLA_FFI_DEFINE_HANDLER(kTopK, (decode_top_k<cudaStream_t, run_top_k>), bind_top_k(bind_stream()),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kMaxOverRanks, run_max_over_ranks,
                       bind_stream().Arg<ffi::AnyBuffer>().RemainingRets().Attr<int32_t>("axis"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kGroupSlots, run_group_slots,
                       bind_stream()
                           .Arg<ffi::BufferR2<ffi::S32>>()
                           .Ret<ffi::BufferR2<ffi::S32>>()
                           .Ret<ffi::BufferR2<ffi::S32>>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_topk

NB_MODULE(_cuda, module) {
  module.def("handlers", [] {
    nanobind::dict handlers;
    for (const auto& [target, handler] : {std::pair{"jax_topk_top_k", jax_topk::kTopK},
                                          {"jax_topk_max_over_ranks", jax_topk::kMaxOverRanks},
                                          {"jax_topk_group_slots", jax_topk::kGroupSlots}}) {
      handlers[target] = nanobind::capsule(reinterpret_cast<void*>(handler));
    }
    return handlers;
  });
  module.attr("description") = JAX_TOPK_DESCRIPTION;
}
