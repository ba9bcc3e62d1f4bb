// The FFI handlers of filter_logits and sample.
#pragma once

#include "arch/ffi.h"
#include "ops/logits/logits.h"

namespace jax_topk {

template <bool kDraws>
using LogitsResult = ffi::ResultBuffer<kDraws ? ffi::S32 : ffi::F32>;

// Each of `settings` holds the next words, as uint32 [*batch, words] or once for all rows. Packing
// them would cost a launch.
inline bool take_settings(ffi::RemainingArgs settings, LogitsProblem& problem) {
  for (size_t i = 0; i < settings.size(); ++i) {
    const auto buffer = settings.get<ffi::Buffer<ffi::U32>>(i);
    if (!buffer) return false;
    const int64_t words = last_dimension(*buffer), count = buffer->element_count();
    if (problem.words + words > kWideDrawWords) return false;
    if (count != words && count != problem.input.rows * words) return false;
    for (int word = 0; word < words; ++word) {
      problem.settings[problem.words++] = {buffer->typed_data() + word,
                                           uint32_t(count == words ? 0 : words)};
    }
  }
  return true;
}

// The result is float32 [*batch, n], or for a draw int32 [*batch, 1].
template <bool kDraws, auto kLaunch = launch_logits>
ffi::Error run_logits(cudaStream_t handle, ffi::AnyBuffer logits, ffi::RemainingArgs settings,
                      LogitsResult<kDraws> result) {
  if (logits.element_count() == 0 || result->element_count() == 0) return ffi::Error::Success();
  const auto refusal = [] { return mismatch(kDraws ? "sample" : "filter_logits"); };
  const auto type = float_type_of(logits);
  const auto input = rows_of(logits, *result, type, true);
  if (!input || input->rows > INT32_MAX || last_dimension(*result) != (kDraws ? 1 : input->n))
    return refusal();
  LogitsProblem problem{*input, *type};
  if (!take_settings(settings, problem)) return refusal();
  if constexpr (kDraws) {
    if (problem.words != kDrawWords && problem.words != kWideDrawWords) return refusal();
    problem.tokens = result->typed_data();
  } else {
    if (problem.words != kFilterWords) return refusal();
    problem.filtered = result->typed_data();
  }
  return on_device(handle, kLaunch, problem);
}

JAX_TOPK_HANDLER(kFilter, run_logits<false>);
JAX_TOPK_HANDLER(kDivide, (run_logits<false, launch_divide>));
JAX_TOPK_HANDLER(kDraw, run_logits<true>);

}  // namespace jax_topk
