// The FFI handlers for the CPU, as a Python module.
#include <nanobind/nanobind.h>

#include "common/mask_ffi.h"
#include "common/merge_ffi.h"
#include "common/ranks_ffi.h"
#include "common/top_k_ffi.h"
#include "dispatch.h"
#include "mask.h"
#include "merge.h"
#include "products.h"
#include "ranks.h"
#include "score.h"
#include "summarise.h"
#include "temper.h"
#include "top_k.h"

namespace jax_topk {
namespace {

Workers workers_of(ffi::ThreadPool& pool) {
  return {pool.num_threads(), [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

template <bool kAreScores>
ffi::Error run_top_k(ffi::ThreadPool pool, const TopKProblem& problem, int32_t /*family*/) {
  if (kAreScores && problem.element_bytes != sizeof(Score)) return mismatch("top_k_dot");
  if (cpu_top_k(problem, kAreScores, workers_of(pool))) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("top_k: the workspace is too small");
}

constexpr auto kDecode = decode_top_k<ffi::ThreadPool, run_top_k<false>>;
XLA_FFI_DEFINE_HANDLER(kTopK, kDecode,
                       binding_of<ffi::ThreadPool>(kDecode, {JAX_TOPK_TOP_K_ATTRIBUTES}));

constexpr auto kDecodeScores = decode_top_k<ffi::ThreadPool, run_top_k<true>>;
XLA_FFI_DEFINE_HANDLER(kBestScores, kDecodeScores,
                       binding_of<ffi::ThreadPool>(kDecodeScores, {JAX_TOPK_TOP_K_ATTRIBUTES}));

ffi::Error run_top_k_mask(ffi::ThreadPool pool, const MaskProblem& problem) {
  cpu_top_k_mask(problem, workers_of(pool));
  return ffi::Error::Success();
}

constexpr auto kDecodeMask = decode_mask<ffi::ThreadPool, run_top_k_mask>;
XLA_FFI_DEFINE_HANDLER(kTopKMask, kDecodeMask,
                       binding_of<ffi::ThreadPool>(kDecodeMask, {JAX_TOPK_MASK_ATTRIBUTES}));

ffi::Error run_merge(ffi::ThreadPool pool, const MergeProblem& problem) {
  cpu_merge(problem, workers_of(pool));
  return ffi::Error::Success();
}

constexpr auto kDecodeMerge = decode_merge<ffi::ThreadPool, run_merge>;
XLA_FFI_DEFINE_HANDLER(kMerge, kDecodeMerge,
                       binding_of<ffi::ThreadPool>(kDecodeMerge, {"largest"}));

ffi::Error run_max_over_ranks(ffi::ThreadPool pool, const RanksProblem& problem) {
  if (!problem.winners) return mismatch("max_over_ranks");
  cpu_max_over_ranks(problem, workers_of(pool));
  return ffi::Error::Success();
}

constexpr auto kDecodeRanks = decode_ranks<ffi::ThreadPool, run_max_over_ranks>;
XLA_FFI_DEFINE_HANDLER(kMaxOverRanks, kDecodeRanks,
                       binding_of<ffi::ThreadPool>(kDecodeRanks, {"axis"}));

template <typename Buffer>
std::optional<Logits> logits_of(const ffi::AnyBuffer& logits, const Buffer& result) {
  const auto type = element_type_of(logits.element_type());
  const auto rows = rows_of(logits, result, type, true);
  if (!rows || type == ElementType::kInt32 || type == ElementType::kUint32) return std::nullopt;
  return Logits{*rows, *type};
}

// `settings` is [*batch, 1], or [*batch, 2] with min-p. All rows may share them.
ffi::Error run_temper(ffi::ThreadPool pool, ffi::AnyBuffer logits, ffi::Buffer<ffi::F32> settings,
                      ffi::ResultBuffer<ffi::F32> divided) {
  if (divided->element_count() == 0) return ffi::Error::Success();
  const auto input = logits_of(logits, *divided);
  const int64_t each = last_dimension(settings), count = settings.element_count();
  if (!input || input->n != last_dimension(*divided) || each < 1 || each > 2 ||
      (count != each && count != each * input->rows)) {
    return mismatch("filter_logits");
  }
  cpu_temper({*input, {settings.typed_data(), each == 2, count == each}, divided->typed_data()},
             workers_of(pool));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kTemper, run_temper, binding_of<ffi::ThreadPool>(run_temper, {}));

// All but `logits` are [*batch, 1]. With min-p, `settings` and `counts` are [*batch, 2].
ffi::Error run_summarise(ffi::ThreadPool pool, ffi::AnyBuffer logits,
                         ffi::Buffer<ffi::F32> settings, ffi::Buffer<ffi::S32> tokens,
                         ffi::ResultBuffer<ffi::F32> best, ffi::ResultBuffer<ffi::S32> best_tokens,
                         ffi::ResultBuffer<ffi::F32> totals, ffi::ResultBuffer<ffi::F32> chosen,
                         ffi::ResultBuffer<ffi::S32> counts) {
  if (best->element_count() == 0) return ffi::Error::Success();
  const auto input = logits_of(logits, *best);
  const bool has_min_p = last_dimension(settings) == 2;
  const auto have_for_each_row = [&](int64_t each, const auto&... buffers) {
    return ((static_cast<int64_t>(buffers.element_count()) == each * input->rows) && ...);
  };
  if (!input || input->n <= (has_min_p ? kMaxRowAbreast : 0) ||
      !have_for_each_row(1, tokens, *best_tokens, *totals, *chosen) ||
      !have_for_each_row(1 + has_min_p, settings, *counts)) {
    return mismatch("log_probs");
  }
  cpu_summarise({*input,
                 {settings.typed_data(), has_min_p, false},
                 tokens.typed_data(),
                 best->typed_data(),
                 best_tokens->typed_data(),
                 totals->typed_data(),
                 chosen->typed_data(),
                 counts->typed_data()},
                workers_of(pool));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kSummarise, run_summarise, binding_of<ffi::ThreadPool>(run_summarise, {}));

ffi::Error run_products(ffi::ThreadPool pool, ffi::BufferR3<ffi::F32> few, ffi::AnyBuffer many,
                        ffi::BufferR0<ffi::S32> first, ffi::ResultBufferR3<ffi::F32> products,
                        bool many_go_down) {
  const auto vectors = logits_of(many, many);
  const auto own = few.dimensions(), all = many.dimensions(), made = products->dimensions();
  const int64_t start = *first.typed_data(), count = made[many_go_down ? 1 : 2];
  if (!vectors || all.size() != 3 || all[2] != own[2] || own[2] < kProductLanes ||
      (all[0] != 1 && all[0] != own[0]) || made[0] != own[0] ||
      made[many_go_down ? 2 : 1] != own[1] || start < 0 || start + count > all[1]) {
    return mismatch("top_k_dot");
  }
  cpu_products({own[0], own[1], count, few.typed_data(), *vectors, start, all[0] == 1 ? 0 : all[1],
                many_go_down, products->typed_data()},
               workers_of(pool));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kProducts, run_products,
                       binding_of<ffi::ThreadPool>(run_products, {"many_go_down"}));

// The GPU's signature, whose workspace is larger than this needs.
ffi::Error run_dispatch(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::BufferR3<ffi::S32> chosen,
                        ffi::Result<ffi::AnyBuffer> rows, ffi::ResultBufferR2<ffi::S32> group_sizes,
                        ffi::ResultBufferR3<ffi::S32> slots,
                        ffi::ResultBufferR2<ffi::S32> row_experts,
                        ffi::ResultBufferR2<ffi::S32> row_sources,
                        ffi::ResultBufferR2<ffi::S32> workspace) {
  CpuDispatchProblem p{chosen.dimensions()[0], chosen.dimensions()[1], chosen.dimensions()[2]};
  p.experts = last_dimension(*group_sizes), p.capacity = last_dimension(*row_experts);
  p.row_bytes = last_dimension(x) * ffi::ByteWidth(x.element_type());
  const auto holds = [&](const auto& buffer, int64_t bytes) {
    return static_cast<int64_t>(buffer.size_bytes()) == p.batches * bytes;
  };
  if (p.tokens * p.choices > INT32_MAX || !holds(x, p.tokens * p.row_bytes) ||
      !holds(*rows, p.capacity * p.row_bytes) || !holds(*group_sizes, 4 * p.experts) ||
      !holds(*slots, 4 * p.tokens * p.choices) || !holds(*row_experts, 4 * p.capacity) ||
      !holds(*row_sources, 4 * p.capacity) || workspace->size_bytes() < group_sizes->size_bytes()) {
    return mismatch("dispatch");
  }
  p.x = static_cast<const std::byte*>(x.untyped_data()), p.chosen = chosen.typed_data();
  p.rows = static_cast<std::byte*>(rows->untyped_data()), p.slots = slots->typed_data();
  p.group_sizes = group_sizes->typed_data(), p.next_rows = workspace->typed_data();
  p.row_experts = row_experts->typed_data(), p.row_sources = row_sources->typed_data();
  cpu_dispatch(p, workers_of(pool));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kDispatch, run_dispatch, binding_of<ffi::ThreadPool>(run_dispatch, {}));

}  // namespace
}  // namespace jax_topk

NB_MODULE(_cpu, module) {
  module.def("handlers", [] {
    nanobind::dict handlers;
    for (const auto& [target, handler] : {std::pair{"jax_topk_top_k", jax_topk::kTopK},
                                          {"jax_topk_top_k_mask", jax_topk::kTopKMask},
                                          {"jax_topk_merge", jax_topk::kMerge},
                                          {"jax_topk_max_over_ranks", jax_topk::kMaxOverRanks},
                                          {"jax_topk_temper", jax_topk::kTemper},
                                          {"jax_topk_summarise", jax_topk::kSummarise},
                                          {"jax_topk_products", jax_topk::kProducts},
                                          {"jax_topk_best_scores", jax_topk::kBestScores},
                                          {"jax_topk_dispatch", jax_topk::kDispatch}}) {
      handlers[target] = nanobind::capsule(reinterpret_cast<void*>(handler));
    }
    return handlers;
  });
  module.attr("description") = JAX_TOPK_DESCRIPTION;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}
