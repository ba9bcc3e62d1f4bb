// filter_logits and sample: finds a row's survivors, then writes them out or draws one.
#include "collectives/cluster_best.cuh"
#include "ops/logits/gumbel.cuh"
#include "ops/logits/survivors.cuh"
#include "select/write_kept.cuh"

namespace jax_topk {
namespace {

// The best of this thread's survivors once noise is added, as a key above a token.
template <typename Bits, typename Noise>
JAX_TOPK_DEVICE Word draw(const Row<Bits>& row, const Pool<Bits>& pool, const Survivors<Bits>& kept,
                          Noise noise) {
  Word best = make_word(~0u, 0);  // With no survivor, every logit is -inf, and the first wins.
  pool.for_each_own([&](Word word) {
    if (!kept.holds(word)) return;
    const uint32_t token = row.position(word) + row.index_of_origin;
    const float score = kept.divided(word) + noise(token);
    best = lesser(best, make_word(key_of_float(score), token));
  });
  return best;
}

template <typename Bits, int kWords>
__global__ void __launch_bounds__(1024) cut_logits(const __grid_constant__ LogitsProblem problem,
                                                   const __grid_constant__ CutPlan plan) {
  const Team team = Team::of_block(plan.cluster_blocks);
  Row<Bits> row(problem.input, team.row());
  const uint32_t* settings = problem.settings + row.number * kWords;
  const Request request = *reinterpret_cast<const Request*>(settings);
  row.winners = candidates_wanted(request, row.length(), plan);
  Pool<Bits> pool(row, team, drawable_words<Bits>(problem.input.codec));
  const Survivors<Bits> kept = find_survivors(problem, row, team, request, plan, pool);

  if constexpr (kWords != kFilterWords) {
    const NoiseSource source = *reinterpret_cast<const NoiseSource*>(settings + kFilterWords);
    const Word own = draw(row, pool, kept, [&](uint32_t token) {
      return kWords == kSampleWords
                 ? gumbel(source, row.problem.n, token)
                 : wide_gumbel(source, settings[kSampleWords], row.problem.n, token);
    });
    with_team_best(own, team, Tally::word_of_each_warp(), [&](Word best) {
      if (lane_id() == 0) problem.tokens[row.number] = low_half(best);
    });
    team.start_leaving();
    team.finish_leaving();
  } else {
    write_kept<float>(
        row, team, pool, problem.filtered, -INFINITY, [&](Word word) { return kept.holds(word); },
        [&](Word word) { return kept.divided(word); });
  }
}

}  // namespace

void launch_logits(Stream& stream, const LogitsProblem& problem, const DeviceLimits& device) {
  const CutPlan plan = plan_cut(problem.input, device, true);
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    const auto kernel = problem.words == kFilterWords   ? cut_logits<Bits, kFilterWords>
                        : problem.words == kSampleWords ? cut_logits<Bits, kSampleWords>
                                                        : cut_logits<Bits, kWideSampleWords>;
    stream.launch(kernel, cut_launch(problem.input, plan), problem, plan);
  });
}

}  // namespace jax_topk
