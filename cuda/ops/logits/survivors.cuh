// Which entries of a row of logits survive temperature, top-k, top-p and min-p.
//
// NaN and -inf take no part: kept or not, they come out as -inf, and are never drawn.
#pragma once

#include <cfloat>

#include "ops/logits/mass.cuh"
#include "select/candidates.cuh"

namespace jax_topk {

template <typename Bits>
struct Survivors {
  WordRange range;
  ByMass<Bits> scale;
  float divisor;
  float least_log2_ratio;

  JAX_TOPK_DEVICE bool meets_min_p(Word word) const {
    return high_half(word) == high_half(range.first) ||
           !(scale.log2_ratio(scale.logit(word)) < least_log2_ratio);
  }
  JAX_TOPK_DEVICE bool holds(Word word) const { return range.holds(word) && meets_min_p(word); }
  JAX_TOPK_DEVICE float divided(Word word) const { return __fdiv_rn(scale.logit(word), divisor); }
};

// From +inf to the lowest finite logit.
template <typename Bits>
JAX_TOPK_DEVICE WordRange drawable_words(KeyCodec codec) {
  const uint32_t masked = codec.key<Bits>(codec.padding);
  return {make_word(static_cast<Bits>(~masked), 0), make_word(masked - 1, ~0u)};
}

// Subnormal temperatures count as 0, as they do in XLA on a CPU.
JAX_TOPK_DEVICE bool is_greedy(const Request& request) { return !(request.temperature >= FLT_MIN); }

// How many survive at most; n for no limit.
JAX_TOPK_DEVICE uint32_t most_survivors(const Request& request, int32_t n) {
  if (is_greedy(request) || request.top_p <= 0 || request.min_p > 1) return 1;
  return request.top_k > 0 ? lesser(request.top_k, n) : n;
}

// How many to list in the first read; n where listing is of no use.
JAX_TOPK_DEVICE uint32_t candidates_wanted(const Request& request, uint32_t n,
                                           const CutPlan& plan) {
  const uint32_t most = most_survivors(request, n);
  if (most < n || !(request.top_p < 1 || request.min_p > 0)) return most;
  return 1 + lesser(n / kEntriesPerNucleusCandidate, plan.capacity * plan.cluster_blocks / 8 * 5);
}

template <typename Bits>
JAX_TOPK_DEVICE Mass mass_of_pool(const Pool<Bits>& pool, const Survivors<Bits>& kept,
                                  Tally& tally) {
  Census own;
  pool.for_each(
      [&](Word word) { own.weight += kept.range.holds(word) ? kept.scale.weight(word) : 0; });
  return tally.census(Tally::kPoolMass, own).weight;
}

template <typename Bits>
JAX_TOPK_DEVICE Mass mass_of_row(const Row<Bits>& row, Team team, const ByMass<Bits>& scale,
                                 Tally& tally) {
  Census own;
  const auto add = [&](uint32_t bits, uint32_t) {
    own.weight += scale.mass(scale.logit_of_bits(bits));
  };
  const auto add_vector = [&](const Vector<Bits>& entries, uint32_t) {
#pragma unroll
    for (int place = 0; place < entries.kLength; ++place) add(entries[place], 0);
  };
  for_each_vector(row, team, add_vector, add);
  return tally.census(Tally::kRowMass, own).weight;
}

// The last word of the shortest prefix that holds `top_p` of the mass in `kept.range`.
template <typename Bits>
JAX_TOPK_DEVICE Word end_of_nucleus(const Row<Bits>& row, Team team, Pool<Bits>& pool,
                                    Word pool_worst, const Survivors<Bits>& kept, float top_p,
                                    Tally& tally) {
  const Mass pooled = mass_of_pool(pool, kept, tally);
  const Mass total =
      kept.range.last <= pool.cutoff() ? pooled : mass_of_row(row, team, kept.scale, tally);
  const Mass target = clamped<Mass>(ceil(static_cast<double>(top_p) * total), 1, total);
  BracketOf<Mass> bracket{kept.range.first, lesser(kept.range.last, pool_worst), 0, pooled};
  if (pooled < target) {
    bracket = {pool.cutoff() + 1, kept.range.last, pooled, total - pooled};
    pool.widen();
  }
  return tally.cut(pool, kept.scale, bracket, target);
}

// Leaves `pool` holding every survivor.
template <typename Bits>
JAX_TOPK_DEVICE Survivors<Bits> find_survivors(const LogitsProblem& problem, const Row<Bits>& row,
                                               Team team, const Request& request,
                                               const CutPlan& plan, Pool<Bits>& pool) {
  Tally tally(team);
  uint32_t most = most_survivors(request, problem.input.n);
  const Bracket all = pool.fill(most < row.length() ? most : 1, plan, tally);
  Survivors<Bits> kept{{all.best, drawable_words<Bits>(problem.input.codec).last},
                       ByMass<Bits>(problem, all.best, request.temperature),
                       request.temperature,
                       request.min_p > 0 ? log2f(fminf(request.min_p, 1)) : -INFINITY};
  if (all.inside == 0) {
    kept.range = {kWorstWord, 0};
    return kept;
  }
  if (is_greedy(request) || !(fabsf(kept.divided(all.best)) < INFINITY)) most = 1, kept.divisor = 1;

  if (most <= all.inside) {
    pool.gather_if_short(plan, tally);
    kept.range.last = tally.cut(pool, ByCount{}, all, most);
  }
  if (most > 1 && request.top_p < 1) {
    kept.range.last = end_of_nucleus(row, team, pool, all.worst, kept, request.top_p, tally);
  }
  if (kept.range.last > pool.cutoff() && kept.meets_min_p(pool.cutoff())) pool.widen();
  return kept;
}

}  // namespace jax_topk
