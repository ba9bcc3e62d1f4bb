// The FFI handlers of filter_logits and sample.
#pragma once

#include "arch/ffi.h"
#include "ops/logits/logits.h"

namespace jax_topk {

template <bool kDraws>
using LogitsResult = ffi::ResultBuffer<kDraws ? ffi::S32 : ffi::F32>;

// The result is float32 [*batch, n], or for a draw int32 [*batch, 1]. `take_settings(problem)`
// tells whether they match.
template <bool kDraws, typename TakeSettings>
ffi::Error run_logits(cudaStream_t handle, ffi::AnyBuffer logits, LogitsResult<kDraws> result,
                      TakeSettings take_settings) {
  if (logits.element_count() == 0 || result->element_count() == 0) return ffi::Error::Success();
  const auto refusal = [] { return mismatch(kDraws ? "sample" : "filter_logits"); };
  const auto type = float_type_of(logits);
  const auto input = rows_of(logits, *result, type, true);
  if (!input || input->rows > INT32_MAX || last_dimension(*result) != (kDraws ? 1 : input->n))
    return refusal();
  LogitsProblem problem{*input, *type};
  if (!take_settings(problem)) return refusal();
  if constexpr (kDraws) {
    if (problem.words != kDrawWords && problem.words != kWideDrawWords) return refusal();
    problem.tokens = result->typed_data();
  } else {
    if (problem.words != kFilterWords) return refusal();
    problem.filtered = result->typed_data();
  }
  return on_device(handle, launch_logits, problem);
}

// `settings` is uint32 [*batch, words].
template <bool kDraws>
ffi::Error run_with_packed_settings(cudaStream_t handle, ffi::AnyBuffer logits,
                                    ffi::Buffer<ffi::U32> settings, LogitsResult<kDraws> result) {
  return run_logits<kDraws>(handle, logits, result, [&](LogitsProblem& problem) {
    const int64_t words = last_dimension(settings), count = settings.element_count();
    if (words > kWideDrawWords || count != problem.input.rows * words) return false;
    problem.words = words;
    problem.take_packed(settings.typed_data());
    return true;
  });
}

// Each of `settings` holds the next words, as uint32 [*batch, words] or once for all rows. Packing
// them would cost a launch.
template <bool kDraws>
ffi::Error run_with_settings(cudaStream_t handle, ffi::AnyBuffer logits,
                             ffi::RemainingArgs settings, LogitsResult<kDraws> result) {
  return run_logits<kDraws>(handle, logits, result, [&](LogitsProblem& problem) {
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
  });
}

JAX_TOPK_HANDLER(kFilter, run_with_settings<false>);
JAX_TOPK_HANDLER(kDraw, run_with_settings<true>);
// Programs that release 0.1.0 saved call these.
JAX_TOPK_HANDLER(kFilterLogits, run_with_packed_settings<false>);
JAX_TOPK_HANDLER(kSample, run_with_packed_settings<true>);

}  // namespace jax_topk
