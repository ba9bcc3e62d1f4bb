// filter_logits and sample: finds a row's survivors, then writes them out or draws one.
#include "ops/logits/ranking.cuh"
#include "ops/logits/rejection.cuh"
#include "ops/logits/unranked.cuh"

namespace jax_topk {
namespace {

template <typename Bits, int kWords>
__global__ void __launch_bounds__(1024)
    filter_or_draw(const __grid_constant__ LogitsProblem problem,
                   const __grid_constant__ LogitsPlan plan) {
  using Noise = Gumbel<kWords == kWideDrawWords>;
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  Row<Bits> row(problem.input, cluster.row());
  const Request request = request_of(problem, row.number);
  row.winners = candidates_wanted(request, row.length(), plan);

  if constexpr (kWords != kFilterWords) {
    const bool is_ranked = max_survivors(request, row.length()) <= plan.max_ranked;
    if (is_ranked && draw_from_ranking<Noise>(problem, plan, request, row, cluster)) return;
  }

  if (is_unranked(request, row.length()) &&
      finish_unranked<Bits, kWords>(problem, request, row, cluster)) {
    return;
  }

  Candidates<Bits, Mass> candidates(row, cluster, drawable_items<Bits>(problem.input.codec), plan);
  const Survivors<Bits> kept =
      find_survivors<kWords != kFilterWords>(problem, row, cluster, request, candidates);
  if constexpr (kWords != kFilterWords) {
    if (const Mass listed = kept.listed_if_unfinished)
      return draw_by_rejection<Noise, Bits>(problem, cluster, kept.range.first, listed);
    const Noise gumbel(problem, row.number);
    Draw draw(row, kept, gumbel);
    if (candidates.is_listed()) {
      offer_list(row, candidates.own_list(), kept, draw);
    } else {
      offer_row(row, cluster, draw);
    }
    finish_draw(problem, row, cluster, draw.best());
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
  if (problem.input.n <= tuning.max_held) return launch_held_logits(stream, problem, device);
  LogitsPlan plan{plan_survivors(problem.input, device)};
  if (problem.words != kFilterWords && problem.input.n <= tuning.ranked_max_n) {
    plan.max_ranked = min(min(tuning.max_ranked, plan.threads), problem.input.n - 1);
    plan.ranking =
        SortLayout(power_of_two_within(2 * plan.max_ranked, kMinSortBins, tuning.max_sort_bins),
                   min<uint32_t>(plan.capacity, tuning.ranked_capacity), plan.max_ranked);
    plan.shared_bytes = max(plan.shared_bytes, plan.ranking.bytes);
  }
  problem.input.sample_seed = stream.sample_seed();
  with_kernel_types(problem, [&](auto bits, auto words) {
    stream.launch(filter_or_draw<decltype(bits), words>, plan.launch(problem.input.rows), problem,
                  plan);
  });
}

}  // namespace jax_topk
