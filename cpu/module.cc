// The FFI handler for the CPU, as a Python module.
#include <nanobind/nanobind.h>

#include "common/top_k_ffi.h"
#include "top_k.h"

namespace jax_topk {
namespace {

ffi::Error run_top_k(ffi::ThreadPool pool, const TopKProblem& problem, int32_t /*family*/) {
  const Workers workers{pool.num_threads(),
                        [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  if (cpu_top_k(problem, workers)) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("top_k: the workspace is too small");
}

constexpr auto kDecode = decode_top_k<ffi::ThreadPool, run_top_k>;
XLA_FFI_DEFINE_HANDLER(kTopK, kDecode,
                       binding_of<ffi::ThreadPool>(kDecode, {JAX_TOPK_TOP_K_ATTRIBUTES}));

}  // namespace
}  // namespace jax_topk

NB_MODULE(_cpu, module) {
  module.def("handlers", [] {
    nanobind::dict handlers;
    handlers["jax_topk_top_k"] = nanobind::capsule(reinterpret_cast<void*>(jax_topk::kTopK));
    return handlers;
  });
  module.attr("description") = JAX_TOPK_DESCRIPTION;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}
