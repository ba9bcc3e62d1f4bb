// The FFI handlers of filter_logits, sample and log_probs.
#pragma once

#include "arch/ffi.h"
#include "ops/logits/logits.h"

namespace jax_topk {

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

// With a row for each of the `result`'s, from `least` to `most` words, and no results as yet.
template <typename Result>
std::optional<LogitsProblem> logits_problem(ffi::AnyBuffer logits, ffi::RemainingArgs settings,
                                            const Result& result, int least, int most) {
  const auto type = float_type_of(logits);
  const auto input = rows_of(logits, result, type, true);
  if (!input || input->rows > INT32_MAX) return std::nullopt;
  LogitsProblem problem{*input, *type};
  if (!take_settings(settings, problem) || problem.words < least || problem.words > most)
    return std::nullopt;
  return problem;
}

template <auto kLaunch, int kMostWords>
ffi::Error run_filter(cudaStream_t handle, ffi::AnyBuffer logits, ffi::RemainingArgs settings,
                      ffi::ResultBuffer<ffi::F32> filtered) {
  if (logits.element_count() == 0 || filtered->element_count() == 0) return ffi::Error::Success();
  auto problem = logits_problem(logits, settings, *filtered, kFilterWords, kMostWords);
  if (!problem || last_dimension(*filtered) != problem->input.n) return mismatch("filter_logits");
  problem->filtered = filtered->typed_data();
  return on_device(handle, kLaunch, *problem);
}

// The tokens are [*batch, 1].
inline ffi::Error run_draw(cudaStream_t handle, ffi::AnyBuffer logits, ffi::RemainingArgs settings,
                           ffi::ResultBuffer<ffi::S32> tokens) {
  if (logits.element_count() == 0 || tokens->element_count() == 0) return ffi::Error::Success();
  auto problem = logits_problem(logits, settings, *tokens, kDrawWords, kWideDrawWords);
  if (!problem || last_dimension(*tokens) != 1) return mismatch("sample");
  problem->tokens = tokens->typed_data();
  return on_device(handle, launch_logits, *problem);
}

// The workspace is [*batch, bytes].
inline ffi::Error run_grid_filter(cudaStream_t handle, ffi::AnyBuffer logits,
                                  ffi::RemainingArgs settings, ffi::ResultBuffer<ffi::F32> filtered,
                                  ffi::ResultBuffer<ffi::U8> workspace, bool has_both_cuts) {
  if (filtered->element_count() == 0) return ffi::Error::Success();
  auto problem = logits_problem(logits, settings, *filtered, kFilterWords, kFilterWords);
  if (!problem || problem->input.rows > kMaxGridFilterRows ||
      last_dimension(*filtered) != problem->input.n ||
      int64_t(workspace->element_count()) != problem->input.rows * kGridFilterWorkspaceBytes) {
    return mismatch("filter_logits");
  }
  problem->filtered = filtered->typed_data(), problem->input.workspace = workspace->typed_data();
  return on_device(handle, launch_grid_filter, *problem, has_both_cuts);
}

// `chosen` and `rank` are [*batch, 1], and the other two [*batch, num_top]. A row is ranked if it
// has top-k or top-p; saved programs may say so of one that has only min-p.
inline ffi::Error run_log_probs(cudaStream_t handle, ffi::AnyBuffer logits,
                                ffi::RemainingArgs settings, ffi::ResultBuffer<ffi::F32> chosen,
                                ffi::ResultBuffer<ffi::S32> rank, ffi::ResultBuffer<ffi::F32> top,
                                ffi::ResultBuffer<ffi::S32> top_tokens, bool has_ranked_rows) {
  if (top->element_count() == 0) return ffi::Error::Success();
  const auto rows = logits_problem(logits, settings, *top, kLogProbsWords, kLogProbsWords);
  const int64_t num_top = last_dimension(*top);
  if (!rows || rows->input.n > kMaxLogProbsRow || num_top > min<int64_t>(kMaxTop, rows->input.n) ||
      top_tokens->element_count() != top->element_count() ||
      chosen->element_count() != size_t(rows->input.rows) ||
      rank->element_count() != size_t(rows->input.rows)) {
    return mismatch("log_probs");
  }
  const LogProbsProblem problem{*rows,
                                uint32_t(num_top),
                                chosen->typed_data(),
                                rank->typed_data(),
                                top->typed_data(),
                                top_tokens->typed_data()};
  return on_device(handle, launch_log_probs, problem, has_ranked_rows);
}

JAX_TOPK_HANDLER(kLogProbs, run_log_probs, "has_filter");
JAX_TOPK_HANDLER(kFilter, (run_filter<launch_logits, kFilterWords>));
JAX_TOPK_HANDLER(kGridFilter, run_grid_filter, "has_both_cuts");
JAX_TOPK_HANDLER(kDivide, (run_filter<launch_divide, kFilterWords + 1>));
JAX_TOPK_HANDLER(kDraw, run_draw);

}  // namespace jax_topk
