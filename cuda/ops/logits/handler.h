// The FFI handlers of filter_logits, sample and log_probs.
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
template <bool kDraws, auto kLaunch = launch_logits, int kSpareWords = 0>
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
    if (problem.words < kFilterWords || problem.words > kFilterWords + kSpareWords)
      return refusal();
    problem.filtered = result->typed_data();
  }
  return on_device(handle, kLaunch, problem);
}

// The workspace is [*batch, bytes].
inline ffi::Error run_grid_filter(cudaStream_t handle, ffi::AnyBuffer logits,
                                  ffi::RemainingArgs settings, ffi::ResultBuffer<ffi::F32> filtered,
                                  ffi::ResultBuffer<ffi::U8> workspace, bool has_both_cuts) {
  if (filtered->element_count() == 0) return ffi::Error::Success();
  const auto type = float_type_of(logits);
  const auto input = rows_of(logits, *filtered, type, true);
  if (!input || input->rows > kMaxGridFilterRows || last_dimension(*filtered) != input->n ||
      int64_t(workspace->element_count()) != input->rows * kGridFilterWorkspaceBytes) {
    return mismatch("filter_logits");
  }
  LogitsProblem problem{*input, *type};
  problem.filtered = filtered->typed_data(), problem.input.workspace = workspace->typed_data();
  if (!take_settings(settings, problem) || problem.words != kFilterWords)
    return mismatch("filter_logits");
  return on_device(handle, launch_grid_filter, problem, has_both_cuts);
}

// `chosen` and `rank` are [*batch, 1], and the other two [*batch, num_top]. A row is ranked if it
// has top-k or top-p; saved programs may say so of one that has only min-p.
inline ffi::Error run_log_probs(cudaStream_t handle, ffi::AnyBuffer logits,
                                ffi::RemainingArgs settings, ffi::ResultBuffer<ffi::F32> chosen,
                                ffi::ResultBuffer<ffi::S32> rank, ffi::ResultBuffer<ffi::F32> top,
                                ffi::ResultBuffer<ffi::S32> top_tokens, bool has_ranked_rows) {
  if (top->element_count() == 0) return ffi::Error::Success();
  const auto type = float_type_of(logits);
  const auto input = rows_of(logits, *top, type, true);
  const int64_t num_top = last_dimension(*top);
  if (!input || input->rows > INT32_MAX || input->n > kMaxLogProbsRow ||
      num_top > min<int64_t>(kMaxTop, input->n) ||
      top_tokens->element_count() != top->element_count() ||
      chosen->element_count() != size_t(input->rows) ||
      rank->element_count() != size_t(input->rows)) {
    return mismatch("log_probs");
  }
  LogProbsProblem problem{{*input, *type},    uint32_t(num_top), chosen->typed_data(),
                          rank->typed_data(), top->typed_data(), top_tokens->typed_data()};
  if (!take_settings(settings, problem) || problem.words != kLogProbsWords)
    return mismatch("log_probs");
  return on_device(handle, launch_log_probs, problem, has_ranked_rows);
}

JAX_TOPK_HANDLER(kLogProbs, run_log_probs, "has_filter");
JAX_TOPK_HANDLER(kFilter, run_logits<false>);
JAX_TOPK_HANDLER(kGridFilter, run_grid_filter, "has_both_cuts");
JAX_TOPK_HANDLER(kDivide, (run_logits<false, launch_divide, 1>));
JAX_TOPK_HANDLER(kDraw, run_logits<true>);

}  // namespace jax_topk
