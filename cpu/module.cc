// The FFI handlers for the CPU, as a Python module.
#include <nanobind/nanobind.h>

#include "common/merge_ffi.h"
#include "common/top_k_ffi.h"
#include "merge.h"
#include "temper.h"
#include "top_k.h"

namespace jax_topk {
namespace {

Workers workers_of(ffi::ThreadPool& pool) {
  return {pool.num_threads(), [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

ffi::Error run_top_k(ffi::ThreadPool pool, const TopKProblem& problem, int32_t /*family*/) {
  if (cpu_top_k(problem, workers_of(pool))) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("top_k: the workspace is too small");
}

constexpr auto kDecode = decode_top_k<ffi::ThreadPool, run_top_k>;
XLA_FFI_DEFINE_HANDLER(kTopK, kDecode,
                       binding_of<ffi::ThreadPool>(kDecode, {JAX_TOPK_TOP_K_ATTRIBUTES}));

ffi::Error run_merge(ffi::ThreadPool pool, const MergeProblem& problem) {
  cpu_merge(problem, workers_of(pool));
  return ffi::Error::Success();
}

constexpr auto kDecodeMerge = decode_merge<ffi::ThreadPool, run_merge>;
XLA_FFI_DEFINE_HANDLER(kMerge, kDecodeMerge,
                       binding_of<ffi::ThreadPool>(kDecodeMerge, {"largest"}));

// `temperatures` is [*batch, 1], or one for all rows. Saved programs fix this signature.
ffi::Error run_temper(ffi::ThreadPool pool, ffi::AnyBuffer logits,
                      ffi::Buffer<ffi::F32> temperatures, ffi::ResultBuffer<ffi::F32> divided) {
  if (divided->element_count() == 0) return ffi::Error::Success();
  const auto type = element_type_of(logits.element_type());
  const auto input = rows_of(logits, *divided, type, true);
  const int64_t count = temperatures.element_count();
  if (!input || type == ElementType::kInt32 || type == ElementType::kUint32 ||
      input->n != last_dimension(*divided) || (count != 1 && count != input->rows)) {
    return mismatch("filter_logits");
  }
  cpu_temper({*input, *type, temperatures.typed_data(), count == 1, divided->typed_data()},
             workers_of(pool));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kTemper, run_temper, binding_of<ffi::ThreadPool>(run_temper, {}));

}  // namespace
}  // namespace jax_topk

NB_MODULE(_cpu, module) {
  module.def("handlers", [] {
    nanobind::dict handlers;
    handlers["jax_topk_top_k"] = nanobind::capsule(reinterpret_cast<void*>(jax_topk::kTopK));
    handlers["jax_topk_merge"] = nanobind::capsule(reinterpret_cast<void*>(jax_topk::kMerge));
    handlers["jax_topk_temper"] = nanobind::capsule(reinterpret_cast<void*>(jax_topk::kTemper));
    return handlers;
  });
  module.attr("description") = JAX_TOPK_DESCRIPTION;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}
