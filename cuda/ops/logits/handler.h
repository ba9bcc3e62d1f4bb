// The FFI handlers of filter_logits and sample.
#pragma once

#include "arch/ffi.h"
#include "ops/logits/logits.h"

namespace jax_topk {

// `settings` is uint32 [*batch, words], laid out as logits.h says. The result is float32
// [*batch, n], or for a draw int32 [*batch, 1].
template <bool kDraws>
ffi::Error run_logits(cudaStream_t handle, ffi::AnyBuffer logits, ffi::Buffer<ffi::U32> settings,
                      ffi::ResultBuffer<kDraws ? ffi::S32 : ffi::F32> result) {
  if (logits.element_count() == 0 || result->element_count() == 0) return ffi::Error::Success();
  const auto type = float_type_of(logits);
  const auto input = rows_of(logits, *result, type, true);
  const int64_t words = last_dimension(settings);
  const bool has_words =
      kDraws ? words == kDrawWords || words == kWideDrawWords : words == kFilterWords;
  if (!input || input->rows > INT32_MAX || !has_words ||
      static_cast<int64_t>(settings.element_count()) != input->rows * words ||
      last_dimension(*result) != (kDraws ? 1 : input->n)) {
    return mismatch(kDraws ? "sample" : "filter_logits");
  }
  LogitsProblem problem{*input, *type, settings.typed_data(), static_cast<int32_t>(words)};
  if constexpr (kDraws) {
    problem.tokens = result->typed_data();
  } else {
    problem.filtered = result->typed_data();
  }
  return on_device(handle, launch_logits, problem);
}

JAX_TOPK_HANDLER(kFilterLogits, run_logits<false>);
JAX_TOPK_HANDLER(kSample, run_logits<true>);

}  // namespace jax_topk
