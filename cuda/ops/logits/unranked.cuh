// Rows that neither top-k nor top-p limits need no threshold, and so no list.
#pragma once

#include "ops/logits/draw.cuh"
#include "select/write_kept.cuh"

namespace jax_topk {

JAX_TOPK_DEVICE float best_of_cluster(Cluster cluster, uint32_t own_key, SummaryStorage& storage) {
  Summary own;
  own.keys.include(own_key);
  return float_of_key(summarize(cluster, own, storage).keys.min);
}

template <typename Bits>
JAX_TOPK_DEVICE float best_logit(const LogitsProblem& problem, const Row<Bits>& row,
                                 Cluster cluster) {
  float best = -INFINITY;
  for_each_entry(row, cluster, [&](uint32_t bits, uint32_t) {
    best = fmaxf(best, to_float<Bits>(bits, problem.type));
  });
  return best_of_cluster(cluster, key_of_float(best), shared<LogitsStorage>().unranked[0]);
}

// Returns the key of this thread's best result.
template <typename Bits>
JAX_TOPK_DEVICE uint32_t write_divided(const LogitsProblem& problem, const Row<Bits>& row,
                                       Cluster cluster, const Survivors<Bits>& kept) {
  float best = -INFINITY;
  rewrite(row, cluster.block, cluster.blocks, problem.filtered, [&](uint32_t bits, uint32_t) {
    const float logit = kept.by_mass.logit_of_bits(bits);
    const float divided = fmaxf(__fdiv_rn(logit, kept.divisor), -INFINITY);
    best = fmaxf(best, divided);
    return logit < kept.least ? -INFINITY : divided;
  });
  if (cluster.blocks > 1) __threadfence();  // Another block may have to write here again.
  return key_of_float(best);
}

// One read does, or two with min-p. False if they were in vain, since the best entry came out
// infinite.
template <typename Bits, int kWords>
JAX_TOPK_DEVICE bool finish_unranked(const LogitsProblem& problem, const Request& request,
                                     const Row<Bits>& row, Cluster cluster) {
  clear(&shared<LogitsStorage>().unranked);
  __syncthreads();
  const float best = request.min_p > 0 ? best_logit(problem, row, cluster) : 0;
  const Survivors<Bits> kept{drawable_items<Bits>(problem.input.codec),
                             {problem, best, request.temperature},
                             request.temperature,
                             least_logit(log_of_min_p(request), best, request.temperature)};
  const auto is_finite = [&](uint32_t own_key) {
    return fabsf(best_of_cluster(cluster, own_key, shared<LogitsStorage>().unranked[1])) < INFINITY;
  };
  if constexpr (kWords != kFilterWords) {
    const Gumbel<kWords == kWideDrawWords> gumbel(problem, row.number);
    Draw draw(row, kept, gumbel);
    offer_row(row, cluster, draw);
    if (!is_finite(key_of(draw.best()))) return false;
    finish_draw(problem, row, cluster, draw.best());
  } else {
    if (!is_finite(write_divided(problem, row, cluster, kept))) return false;
    cluster.start_leaving();
    cluster.finish_leaving();
  }
  return true;
}

}  // namespace jax_topk
