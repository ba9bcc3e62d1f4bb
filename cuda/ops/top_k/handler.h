// The FFI handlers of top_k, max_over_ranks and top_k_mask.
#pragma once

#include "arch/ffi.h"
#include "common/top_k_ffi.h"
#include "ops/logits/logits.h"
#include "ops/ranks/ranks.h"
#include "ops/top_k/top_k.h"

namespace jax_topk {

inline ffi::Error run_top_k(cudaStream_t handle, const TopKProblem& problem, int32_t family) {
  return on_device(handle, [&](Stream& stream, const DeviceLimits& limits) {
    const auto plan = plan_top_k(problem, limits, static_cast<KernelFamily>(family));
    if (!plan) return ffi::Error::InvalidArgument("top_k: no kernel for this shape and workspace");
    launch_top_k(stream, problem, *plan);
    return ffi::Error::Success();
  });
}

// The results are values and int32 ranks, or one float32 array of pairs.
inline ffi::Error run_max_over_ranks(cudaStream_t handle, ffi::AnyBuffer x,
                                     ffi::RemainingRets results, int32_t axis) {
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
    return mismatch("max_over_ranks");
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

// `ks` and the bounds are int32 [*batch], as in top_k.
inline ffi::Error run_top_k_mask(cudaStream_t handle, ffi::AnyBuffer operand,
                                 ffi::Buffer<ffi::S32> ks, ffi::RemainingArgs bounds,
                                 ffi::ResultBuffer<ffi::PRED> mask, bool largest, bool has_starts,
                                 bool has_lengths) {
  if (operand.element_count() == 0 || mask->element_count() == 0) return ffi::Error::Success();
  auto input = rows_of(operand, *mask, element_type_of(operand.element_type()), largest);
  if (!input || !decode_windows(bounds, has_starts, has_lengths, *input) ||
      static_cast<int64_t>(ks.element_count()) != input->rows ||
      last_dimension(*mask) != input->n) {
    return mismatch("top_k_mask");
  }
  const MaskProblem problem{*input, ks.typed_data(), static_cast<uint8_t*>(mask->untyped_data())};
  return on_device(handle, [&](Stream& stream, const DeviceLimits& limits) {
    launch_top_k_mask(stream, problem, limits);
    return ffi::Error::Success();
  });
}

XLA_FFI_DEFINE_HANDLER(kTopK, (decode_top_k<cudaStream_t, run_top_k>), bind_top_k(bind_stream()),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kMaxOverRanks, run_max_over_ranks,
                       bind_stream().Arg<ffi::AnyBuffer>().RemainingRets().Attr<int32_t>("axis"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kTopKMask, run_top_k_mask,
                       bind_stream()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::Buffer<ffi::S32>>()
                           .RemainingArgs()
                           .Ret<ffi::Buffer<ffi::PRED>>()
                           .Attr<bool>("largest")
                           .Attr<bool>("has_starts")
                           .Attr<bool>("has_lengths"),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_topk
