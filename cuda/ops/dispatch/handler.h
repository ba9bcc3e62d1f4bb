// The FFI handlers of route, dispatch and the counting sort.
#pragma once

#include "arch/ffi.h"
#include "ops/dispatch/dispatch.h"
#include "ops/dispatch/group_slots.h"
#include "ops/route/route.h"

namespace jax_topk {

inline ffi::Error run_group_slots(cudaStream_t handle, ffi::BufferR2<ffi::S32> indices,
                                  ffi::ResultBufferR2<ffi::S32> starts,
                                  ffi::ResultBufferR2<ffi::S32> slots) {
  const int64_t lists = indices.dimensions()[0];
  if (starts->dimensions()[0] != lists || last_dimension(*starts) < 1 ||
      slots->element_count() != indices.element_count()) {
    return mismatch("group_slots");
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

inline bool has_kernel(const RouteSettings& settings) {
  const auto& [experts, k, score, groups, top_groups, sums_top_two, normalize, scale] = settings;
  if (k > lesser(experts, kRouteMostK) || experts > kRouteMostExperts) return false;
  return groups == 0 ||
         (groups > 0 && experts % groups == 0 && int64_t{top_groups} * (experts / groups) >= k);
}

// `optional_bias` is nothing, or float32 [experts], or float32 shaped like the logits.
inline ffi::Error run_route(cudaStream_t handle, ffi::AnyBuffer logits,
                            ffi::RemainingArgs optional_bias, ffi::ResultBuffer<ffi::F32> weights,
                            ffi::ResultBuffer<ffi::S32> chosen, int32_t score, int32_t groups,
                            int32_t top_groups, bool sums_top_two, bool normalize, float scale) {
  if (chosen->element_count() == 0) return ffi::Error::Success();
  const RouteSettings settings{static_cast<int32_t>(last_dimension(logits)),
                               static_cast<int32_t>(last_dimension(*chosen)),
                               static_cast<RouterScore>(score),
                               groups,
                               top_groups,
                               sums_top_two,
                               normalize,
                               scale};
  const auto type = float_type_of(logits);
  const size_t rows = chosen->element_count() / settings.k, experts = settings.experts;
  if (!type || !has_kernel(settings) || logits.element_count() != rows * experts ||
      weights->element_count() != chosen->element_count()) {
    return mismatch("route");
  }
  RouteProblem problem{settings,
                       static_cast<int64_t>(rows),
                       *type,
                       logits.untyped_data(),
                       nullptr,
                       0,
                       weights->typed_data(),
                       chosen->typed_data()};
  if (!optional_bias.empty()) {
    auto bias = optional_bias.get<ffi::Buffer<ffi::F32>>(0);
    const size_t count = bias.has_value() ? bias->element_count() : 0;
    if (count != experts && count != rows * experts) return mismatch("route");
    problem.bias = bias->typed_data();
    problem.bias_stride = count == experts ? 0 : settings.experts;
  }
  return on_device(handle, [&](Stream& stream, const DeviceLimits& limits) {
    launch_route(stream, problem, limits);
    return ffi::Error::Success();
  });
}

// The shapes are in moe/dispatch.h. The workspace is int32, and holds its last three arrays.
inline ffi::Error run_dispatch(cudaStream_t handle, ffi::AnyBuffer x,
                               ffi::BufferR3<ffi::S32> chosen, ffi::Result<ffi::AnyBuffer> rows,
                               ffi::ResultBufferR2<ffi::S32> group_sizes,
                               ffi::ResultBufferR3<ffi::S32> slots,
                               ffi::ResultBufferR2<ffi::S32> row_experts,
                               ffi::ResultBufferR2<ffi::S32> row_sources,
                               ffi::ResultBufferR2<ffi::S32> workspace) {
  const size_t batches = chosen.dimensions()[0], tokens = chosen.dimensions()[1],
               choices = chosen.dimensions()[2];
  if (batches == 0) return ffi::Error::Success();
  const size_t experts = last_dimension(*group_sizes), capacity = last_dimension(*row_experts);
  const size_t row_bytes = last_dimension(x) * ffi::ByteWidth(x.element_type());
  if (tokens * choices > INT32_MAX || x.size_bytes() != batches * tokens * row_bytes ||
      rows->size_bytes() != batches * capacity * row_bytes ||
      slots->element_count() != chosen.element_count() ||
      group_sizes->element_count() != batches * experts ||
      row_experts->element_count() != batches * capacity ||
      row_sources->element_count() != batches * capacity ||
      workspace->element_count() !=
          batches * ((experts + 1) * (1 + most_dispatch_chunks(experts)) + tokens * choices)) {
    return mismatch("dispatch");
  }
  auto* starts = static_cast<uint32_t*>(workspace->untyped_data());
  const DispatchProblem problem{static_cast<int64_t>(batches),
                                static_cast<uint32_t>(tokens),
                                static_cast<uint32_t>(choices),
                                static_cast<uint32_t>(experts),
                                static_cast<uint32_t>(capacity),
                                static_cast<int64_t>(row_bytes),
                                x.untyped_data(),
                                static_cast<const uint32_t*>(chosen.untyped_data()),
                                rows->untyped_data(),
                                group_sizes->typed_data(),
                                slots->typed_data(),
                                row_experts->typed_data(),
                                row_sources->typed_data(),
                                starts,
                                starts + batches * (experts + 1),
                                starts + batches * (experts + 1 + tokens * choices)};
  return on_device(handle, [&](Stream& stream, const DeviceLimits& limits) {
    launch_dispatch(stream, problem, limits);
    return ffi::Error::Success();
  });
}

XLA_FFI_DEFINE_HANDLER(kGroupSlots, run_group_slots,
                       bind_stream()
                           .Arg<ffi::BufferR2<ffi::S32>>()
                           .Ret<ffi::BufferR2<ffi::S32>>()
                           .Ret<ffi::BufferR2<ffi::S32>>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kRoute, run_route,
                       bind_stream()
                           .Arg<ffi::AnyBuffer>()
                           .RemainingArgs()
                           .Ret<ffi::Buffer<ffi::F32>>()
                           .Ret<ffi::Buffer<ffi::S32>>()
                           .Attr<int32_t>("score")
                           .Attr<int32_t>("groups")
                           .Attr<int32_t>("top_groups")
                           .Attr<bool>("sums_top_two")
                           .Attr<bool>("normalize")
                           .Attr<float>("scale"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kDispatch, run_dispatch,
                       bind_stream()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::BufferR3<ffi::S32>>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::BufferR2<ffi::S32>>()
                           .Ret<ffi::BufferR3<ffi::S32>>()
                           .Ret<ffi::BufferR2<ffi::S32>>()
                           .Ret<ffi::BufferR2<ffi::S32>>()
                           .Ret<ffi::BufferR2<ffi::S32>>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_topk
