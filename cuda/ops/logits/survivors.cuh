// Which entries of a row of logits survive temperature, top-k, top-p and min-p.
//
// NaN and -inf take no part: kept or not, they come out as -inf, and are never drawn.
#pragma once

#include <cfloat>

#include "ops/logits/mass.cuh"
#include "select/candidates.cuh"

namespace jax_topk {

struct LogitsStorage {
  CandidatesStorage<Mass> candidates;
  SummaryStorage masses[2];    // Of the candidates, and of the row.
  SummaryStorage unranked[2];  // Of the logits, and of the results.
  WarpResults best;
  struct {
    WarpResults bids, total, ahead;
  } rejection;
};

inline CandidatesPlan plan_survivors(const TopKShape& shape, const DeviceLimits& device) {
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  const int for_nucleus =
      ceil_div(shape.n / kEntriesPerNucleusCandidate, tuning.nucleus_candidates_per_block);
  return plan_candidates<LogitsStorage>(shape, device, tuning, for_nucleus);
}

// A dropped NaN or -inf would take the division's slow path, and so would a zero.
JAX_TOPK_DEVICE float divided_if(bool is_kept, float logit, float divisor) {
  const float divided = __fdiv_rn(is_kept && logit != 0 ? logit : 1, divisor);
  return !is_kept ? -INFINITY : logit != 0 ? divided : logit;
}

template <typename Bits>
struct Survivors {
  ItemRange range;
  ByMass<Bits> by_mass;
  float divisor;
  float least;                    // The lowest logit that meets min-p.
  Mass listed_if_unfinished = 0;  // The candidates' mass, where top-p has yet to be applied.

  JAX_TOPK_DEVICE bool meets_min_p(KeyIndex item) const { return !(by_mass.logit(item) < least); }
  JAX_TOPK_DEVICE bool holds(KeyIndex item) const { return range.holds(item) && meets_min_p(item); }
  JAX_TOPK_DEVICE float divided(KeyIndex item) const {
    return divided_if(true, by_mass.logit(item), divisor);
  }
};

// From +inf to the lowest finite logit.
template <typename Bits>
JAX_TOPK_DEVICE ItemRange drawable_items(KeyCodec codec) {
  const uint32_t masked = codec.key<Bits>(codec.padding);
  return {make_item(static_cast<Bits>(~masked), 0), make_item(masked - 1, ~0u)};
}

JAX_TOPK_DEVICE Request request_of(const LogitsProblem& problem, int64_t row) {
  const auto real = [&](Word word) { return __uint_as_float(problem.word(word, row)); };
  return {real(Word::kTemperature), static_cast<int32_t>(problem.word(Word::kTopK, row)),
          real(Word::kTopP), real(Word::kMinP)};
}

// Subnormal temperatures count as 0, as they do in XLA on a CPU.
JAX_TOPK_DEVICE bool is_greedy(const Request& request) { return !(request.temperature >= FLT_MIN); }

// How many survive at most; n for no limit.
JAX_TOPK_DEVICE uint32_t max_survivors(const Request& request, int32_t n) {
  if (is_greedy(request) || request.top_p <= 0 || request.min_p > 1) return 1;
  return request.top_k > 0 ? min(request.top_k, n) : n;
}

JAX_TOPK_DEVICE bool stays_undivided(const Request& request, float best) {
  return is_greedy(request) || !(fabsf(__fdiv_rn(best, request.temperature)) < INFINITY);
}
JAX_TOPK_DEVICE float divisor_for(const Request& request, float best) {
  return stays_undivided(request, best) ? 1 : request.temperature;
}
JAX_TOPK_DEVICE bool keeps_only_best(const Request& request, float best) {
  return max_survivors(request, 2) == 1 || stays_undivided(request, best);
}

JAX_TOPK_DEVICE bool is_unranked(const Request& request, uint32_t n) {
  return max_survivors(request, n) == n && request.temperature < INFINITY && !(request.top_p < 1);
}

JAX_TOPK_DEVICE float log_of_min_p(const Request& request) {
  return request.min_p > 0 ? logf(fminf(request.min_p, 1)) : -INFINITY;
}

// The lowest that meets min-p. It is never above `best`, and may be NaN where all do.
JAX_TOPK_DEVICE float least_logit(float log_min_p, float best, float divisor) {
  return __fmaf_ru(divisor, log_min_p, best);
}

// The mass that a nucleus must reach.
JAX_TOPK_DEVICE Mass nucleus(float top_p, Mass total) {
  return clamp<Mass>(ceil(static_cast<double>(top_p) * total), 1, total);
}

// Before top-k and top-p, from the best drawable item, or kWorstItem if there is none. It may cut
// `most` to 1.
template <typename Bits>
JAX_TOPK_DEVICE Survivors<Bits> survivors_from(const LogitsProblem& problem, const Request& request,
                                               KeyIndex best, uint32_t& most) {
  const float best_logit =
      to_float<Bits>(problem.input.codec.bits<Bits>(key_of(best)), problem.type);
  Survivors<Bits> kept{{best, drawable_items<Bits>(problem.input.codec).last},
                       ByMass<Bits>(problem, best_logit, request.temperature),
                       request.temperature};
  if (best == kWorstItem || stays_undivided(request, best_logit)) most = 1, kept.divisor = 1;
  kept.least = least_logit(log_of_min_p(request), best_logit, kept.divisor);
  return kept;
}

// How many to list in the first read; n where listing is of no use.
JAX_TOPK_DEVICE uint32_t candidates_wanted(const Request& request, uint32_t n,
                                           const CandidatesPlan& plan) {
  const uint32_t most = max_survivors(request, n);
  if (most < n || !(request.top_p < 1 || request.min_p > 0)) return most;
  return 1 + min(n / kEntriesPerNucleusCandidate,
                 plan.capacity * plan.cluster_blocks / 8 * kNucleusEighths);
}

template <typename Bits>
JAX_TOPK_DEVICE Mass mass_of_candidates(const Candidates<Bits, Mass>& candidates,
                                        const Survivors<Bits>& kept) {
  Summary own;
  candidates.for_each(
      [&](KeyIndex item) { own.weight += kept.range.holds(item) ? kept.by_mass.weight(item) : 0; });
  return summarize(candidates.scope(), own, shared<LogitsStorage>().masses[0]).weight;
}

template <typename Bits>
JAX_TOPK_DEVICE Mass mass_of_row(const Row<Bits>& row, Cluster cluster,
                                 const ByMass<Bits>& by_mass) {
  Summary own;
  for_each_entry(row, cluster,
                 [&](uint32_t bits, uint32_t) { own.weight += by_mass.weight_of_bits(bits); });
  return summarize(cluster, own, shared<LogitsStorage>().masses[1]).weight;
}

// Whether the entries after the list seem to hold so much that the nucleus goes on among them.
template <typename Bits>
JAX_TOPK_DEVICE bool seems_flat(const Row<Bits>& row, const ByMass<Bits>& by_mass, KeyIndex cutoff,
                                Mass listed, float top_p) {
  const float unlisted = kFlatTailShare * row.length() * static_cast<float>(by_mass.weight(cutoff));
  return unlisted * top_p > listed * (1 - top_p);
}

// Ends `kept.range` at the shortest prefix that holds `top_p` of its mass. With `kGivesUpIfFlat`,
// it does not look for that after the candidates.
template <bool kGivesUpIfFlat, typename Bits>
JAX_TOPK_DEVICE void cut_to_nucleus(const Row<Bits>& row, Cluster cluster,
                                    Candidates<Bits, Mass>& candidates, KeyIndex worst_candidate,
                                    Survivors<Bits>& kept, float top_p) {
  const Mass listed = mass_of_candidates(candidates, kept);
  const auto give_up = [&] { kept.listed_if_unfinished = listed; };
  Mass total = listed;
  if (kept.range.last > candidates.cutoff()) {
    if (kGivesUpIfFlat && seems_flat(row, kept.by_mass, candidates.cutoff(), listed, top_p))
      return give_up();
    total = mass_of_row(row, cluster, kept.by_mass);
  }
  const Mass target = nucleus(top_p, total);
  WeightedRange<Mass> range{kept.range.first, min(kept.range.last, worst_candidate), 0, listed};
  if (listed < target) {
    if (kGivesUpIfFlat) return give_up();
    range = {candidates.cutoff() + 1, kept.range.last, listed, total - listed};
    candidates.widen();
  }
  kept.range.last = candidates.threshold(kept.by_mass, range, target);
}

// Leaves `candidates` holding every survivor.
template <bool kGivesUpIfFlat, typename Bits>
JAX_TOPK_DEVICE Survivors<Bits> find_survivors(const LogitsProblem& problem, const Row<Bits>& row,
                                               Cluster cluster, const Request& request,
                                               Candidates<Bits, Mass>& candidates) {
  clear(&shared<LogitsStorage>().masses);
  uint32_t most = max_survivors(request, problem.input.n);
  const KeyRange all = candidates.fill(most < row.length() ? most : 1);
  Survivors<Bits> kept =
      survivors_from<Bits>(problem, request, all.inside ? all.best : kWorstItem, most);
  if (all.inside == 0) return kept;
  const bool has_limit = most < row.length() || candidates.is_listed();
  if (has_limit && most <= all.inside) kept.range.last = candidates.last_winner(all, most);
  if (most > 1 && request.top_p < 1)
    cut_to_nucleus<kGivesUpIfFlat>(row, cluster, candidates, all.worst, kept, request.top_p);
  if (kept.range.last > candidates.cutoff() && kept.meets_min_p(candidates.cutoff()))
    candidates.widen();
  return kept;
}

}  // namespace jax_topk
