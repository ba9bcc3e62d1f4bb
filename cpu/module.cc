// The FFI handlers for the CPU, as a Python module.
#include <nanobind/nanobind.h>

#include "common/merge_ffi.h"
#include "common/top_k_ffi.h"
#include "merge.h"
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

}  // namespace
}  // namespace jax_topk

NB_MODULE(_cpu, module) {
  module.def("handlers", [] {
    nanobind::dict handlers;
    handlers["jax_topk_top_k"] = nanobind::capsule(reinterpret_cast<void*>(jax_topk::kTopK));
    handlers["jax_topk_merge"] = nanobind::capsule(reinterpret_cast<void*>(jax_topk::kMerge));
    return handlers;
  });
  module.attr("description") = JAX_TOPK_DESCRIPTION;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}
