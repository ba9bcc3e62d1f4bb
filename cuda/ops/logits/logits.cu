// filter_logits and sample: finds a row's survivors, then writes them out or draws one.
#include "ops/logits/draw.cuh"
#include "select/write_kept.cuh"

namespace jax_topk {
namespace {

// Where nothing is filtered, one read does. It is in vain only if the best entry comes out
// infinite.
JAX_TOPK_DEVICE bool is_best_finite(Cluster cluster, uint32_t own_key) {
  Summary own;
  own.keys.include(own_key);
  const uint32_t key = summarize(cluster, own, shared<LogitsStorage>().unfiltered).keys.min;
  return fabsf(float_of_key(key)) < INFINITY;
}

template <typename Bits>
JAX_TOPK_DEVICE bool divide_all(const LogitsProblem& problem, const Row<Bits>& row, Cluster cluster,
                                float temperature) {
  float best = -INFINITY;
  rewrite(row, cluster, problem.filtered + row.number * problem.input.n + row.index_of_origin,
          [&](uint32_t bits, uint32_t) {
            const float divided =
                fmaxf(__fdiv_rn(to_float<Bits>(bits, problem.type), temperature), -INFINITY);
            best = fmaxf(best, divided);
            return divided;
          });
  if (cluster.blocks > 1) __threadfence();  // Another block may have to write here again.
  return is_best_finite(cluster, key_of_float(best));
}

template <typename Bits>
JAX_TOPK_DEVICE void finish_draw(const LogitsProblem& problem, const Row<Bits>& row,
                                 Cluster cluster, KeyIndex own) {
  finish_with_best(cluster, own, shared<LogitsStorage>().best, [&](KeyIndex best) {
    if (lane_id() == 0) problem.tokens[row.number] = index_of(best);
  });
}

template <typename Bits, int kWords>
__global__ void __launch_bounds__(1024)
    filter_or_draw(const __grid_constant__ LogitsProblem problem,
                   const __grid_constant__ CandidatesPlan plan) {
  using Noise = Gumbel<kWords == kWideDrawWords>;
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  Row<Bits> row(problem.input, cluster.row());
  const uint32_t* settings = problem.settings + row.number * kWords;
  const Request request = *reinterpret_cast<const Request*>(settings);
  row.winners = candidates_wanted(request, row.length(), plan);

  if (keeps_all(request, row.length())) {
    clear(&shared<LogitsStorage>().unfiltered);
    __syncthreads();
    if constexpr (kWords != kFilterWords) {
      const Survivors<Bits> all{drawable_items<Bits>(problem.input.codec),
                                {problem, 0, request.temperature},
                                request.temperature,
                                -INFINITY};
      const KeyIndex own = draw_from_row(row, cluster, all, Noise(settings, row.length()));
      if (is_best_finite(cluster, key_of(own))) return finish_draw(problem, row, cluster, own);
    } else if (divide_all(problem, row, cluster, request.temperature)) {
      return cluster.start_leaving(), cluster.finish_leaving();
    }
  }

  Candidates<Bits, Mass> candidates(row, cluster, drawable_items<Bits>(problem.input.codec), plan);
  const Survivors<Bits> kept = find_survivors(problem, row, cluster, request, candidates);
  if constexpr (kWords != kFilterWords) {
    const Noise gumbel(settings, row.length());
    finish_draw(problem, row, cluster,
                candidates.is_listed() ? draw_from_list(row, candidates, kept, gumbel)
                                       : draw_from_row(row, cluster, kept, gumbel));
  } else {
    write_kept<float>(
        row, cluster, candidates, problem.filtered, -INFINITY,
        [&](KeyIndex item) { return kept.holds(item); },
        [&](KeyIndex item) { return kept.divided(item); });
  }
}

}  // namespace

void launch_logits(Stream& stream, LogitsProblem problem, const DeviceLimits& device) {
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  if (problem.input.n <= tuning.short_max_n) return launch_short_logits(stream, problem, device);
  const int for_nucleus =
      ceil_div(problem.input.n / kEntriesPerNucleusCandidate, tuning.nucleus_candidates_per_block);
  const auto plan = plan_candidates<LogitsStorage>(problem.input, device, tuning, for_nucleus);
  problem.input.sample_seed = stream.sample_seed();
  with_kernel_types(problem, [&](auto bits, auto words) {
    stream.launch(filter_or_draw<decltype(bits), words>, plan.launch(problem.input.rows), problem,
                  plan);
  });
}

}  // namespace jax_topk
