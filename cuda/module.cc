// The FFI handlers for CUDA, as a Python module. Saved programs hold their names and signatures,
// so neither may change.
#include <nanobind/nanobind.h>

#include "ops/dispatch/handler.h"
#include "ops/logits/handler.h"
#include "ops/mask/handler.h"
#include "ops/merge/handler.h"
#include "ops/ranks/handler.h"
#include "ops/reduce/handler.h"
#include "ops/route/handler.h"
#include "ops/top_k/handler.h"

#ifdef JAX_TOPK_WITH_HOPPER
#include "ops/matmul/handler.h"
#endif

NB_MODULE(_cuda, module) {
  module.def("handlers", [] {
    nanobind::dict handlers;
    for (const auto& [target, handler] : {std::pair{"jax_topk_top_k", jax_topk::kTopK},
                                          {"jax_topk_merge", jax_topk::kMerge},
                                          {"jax_topk_max_over_ranks", jax_topk::kMaxOverRanks},
                                          {"jax_topk_top_k_mask", jax_topk::kTopKMask},
                                          {"jax_topk_group_slots", jax_topk::kGroupSlots},
                                          {"jax_topk_route", jax_topk::kRoute},
                                          {"jax_topk_dispatch", jax_topk::kDispatch},
                                          {"jax_topk_reduce_gradients", jax_topk::kReduceGradients},
#ifdef JAX_TOPK_WITH_HOPPER
                                          {"jax_topk_grouped_product", jax_topk::kGroupedProduct},
                                          {"jax_topk_grouped_outer", jax_topk::kGroupedOuter},
                                          {"jax_topk_scores", jax_topk::kScores},
#endif
                                          {"jax_topk_filter", jax_topk::kFilter},
                                          {"jax_topk_grid_filter", jax_topk::kGridFilter},
                                          {"jax_topk_draw", jax_topk::kDraw},
                                          {"jax_topk_divide", jax_topk::kDivide},
                                          {"jax_topk_log_probs", jax_topk::kLogProbs},
                                          // Programs that release 0.1.0 saved call these two.
                                          {"jax_topk_filter_logits", jax_topk::kFilter},
                                          {"jax_topk_sample", jax_topk::kDraw}}) {
      handlers[target] = nanobind::capsule(reinterpret_cast<void*>(handler));
    }
    return handlers;
  });
  module.def("fix_sample_seed", [](bool is_fixed) { jax_topk::Stream::is_seed_fixed = is_fixed; });
  module.attr("description") = JAX_TOPK_DESCRIPTION;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}
