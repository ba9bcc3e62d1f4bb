// filter_logits and sample: finds a row's survivors, then writes them out or draws one.
#include "ops/logits/gumbel.cuh"
#include "ops/logits/survivors.cuh"
#include "select/write_kept.cuh"

namespace jax_topk {
namespace {

// The best of this thread's survivors once noise is added, as a key above a token.
template <typename Bits, typename Noise>
JAX_TOPK_DEVICE KeyIndex draw(const Row<Bits>& row, const Candidates<Bits, Mass>& candidates,
                              const Survivors<Bits>& kept, Noise noise) {
  KeyIndex best = make_item(~0u, 0);  // With no survivor, every logit is -inf, and the first wins.
  candidates.for_each_own([&](KeyIndex item) {
    if (!kept.holds(item)) return;
    const uint32_t token = row.position(item) + row.index_of_origin;
    const float score = kept.divided(item) + noise(token);
    best = min(best, make_item(key_of_float(score), token));
  });
  return best;
}

template <typename Bits, int kWords>
__global__ void __launch_bounds__(1024)
    filter_or_draw(const __grid_constant__ LogitsProblem problem,
                   const __grid_constant__ CandidatesPlan plan) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  Row<Bits> row(problem.input, cluster.row());
  const uint32_t* settings = problem.settings + row.number * kWords;
  const Request request = *reinterpret_cast<const Request*>(settings);
  row.winners = candidates_wanted(request, row.length(), plan);
  Candidates<Bits, Mass> candidates(row, cluster, drawable_items<Bits>(problem.input.codec), plan,
                                    shared<LogitsStorage>().candidates);
  const Survivors<Bits> kept = find_survivors(problem, row, cluster, request, candidates);

  if constexpr (kWords != kFilterWords) {
    const NoiseSource source = *reinterpret_cast<const NoiseSource*>(settings + kFilterWords);
    const KeyIndex own = draw(row, candidates, kept, [&](uint32_t token) {
      return kWords == kDrawWords ? gumbel(source, row.problem.n, token)
                                  : wide_gumbel(source, settings[kDrawWords], row.problem.n, token);
    });
    finish_with_best(cluster, own, shared<LogitsStorage>().best, [&](KeyIndex best) {
      if (lane_id() == 0) problem.tokens[row.number] = index_of(best);
    });
  } else {
    write_kept<float>(
        row, cluster, candidates, problem.filtered, -INFINITY,
        [&](KeyIndex item) { return kept.holds(item); },
        [&](KeyIndex item) { return kept.divided(item); });
  }
}

}  // namespace

void launch_logits(Stream& stream, const LogitsProblem& problem, const DeviceLimits& device) {
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  const int for_nucleus =
      ceil_div(problem.input.n / kEntriesPerNucleusCandidate, tuning.nucleus_candidates_per_block);
  const auto plan = plan_candidates<LogitsStorage>(problem.input, device, tuning, for_nucleus);
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    const auto kernel = problem.words == kFilterWords ? filter_or_draw<Bits, kFilterWords>
                        : problem.words == kDrawWords ? filter_or_draw<Bits, kDrawWords>
                                                      : filter_or_draw<Bits, kWideDrawWords>;
    stream.launch(kernel, plan.launch(problem.input.rows), problem, plan);
  });
}

}  // namespace jax_topk
