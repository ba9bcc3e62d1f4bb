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

template <typename Bits>
struct Survivors {
  ItemRange range;
  ByMass<Bits> by_mass;
  float divisor;
  float min_log2_ratio;

  JAX_TOPK_DEVICE bool meets_min_p(KeyIndex item) const {
    return key_of(item) == key_of(range.first) ||
           !(by_mass.log2_ratio(by_mass.logit(item)) < min_log2_ratio);
  }
  JAX_TOPK_DEVICE bool holds(KeyIndex item) const { return range.holds(item) && meets_min_p(item); }
  JAX_TOPK_DEVICE float divided(KeyIndex item) const {
    return __fdiv_rn(by_mass.logit(item), divisor);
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

JAX_TOPK_DEVICE bool is_unranked(const Request& request, uint32_t n) {
  return max_survivors(request, n) == n && request.temperature < INFINITY && !(request.top_p < 1);
}

JAX_TOPK_DEVICE float min_log2_ratio(const Request& request) {
  return request.min_p > 0 ? log2f(fminf(request.min_p, 1)) : -INFINITY;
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
                       request.temperature,
                       min_log2_ratio(request)};
  if (best == kWorstItem || is_greedy(request) || !(fabsf(kept.divided(best)) < INFINITY)) {
    most = 1, kept.divisor = 1;
  }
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

// The last item of the shortest prefix that holds `top_p` of the mass in `kept.range`.
template <typename Bits>
JAX_TOPK_DEVICE KeyIndex end_of_nucleus(const Row<Bits>& row, Cluster cluster,
                                        Candidates<Bits, Mass>& candidates,
                                        KeyIndex worst_candidate, const Survivors<Bits>& kept,
                                        float top_p) {
  const Mass listed = mass_of_candidates(candidates, kept);
  const Mass total =
      kept.range.last <= candidates.cutoff() ? listed : mass_of_row(row, cluster, kept.by_mass);
  const Mass target = nucleus(top_p, total);
  WeightedRange<Mass> range{kept.range.first, min(kept.range.last, worst_candidate), 0, listed};
  if (listed < target) {
    range = {candidates.cutoff() + 1, kept.range.last, listed, total - listed};
    candidates.widen();
  }
  return candidates.threshold(kept.by_mass, range, target);
}

// A row's survivors, found in two steps.
template <typename Bits>
class SurvivorSearch {
 public:
  // Lists the candidates, and applies all but top-p.
  JAX_TOPK_DEVICE SurvivorSearch(const LogitsProblem& problem, const Row<Bits>& row,
                                 Cluster cluster, const Request& request,
                                 Candidates<Bits, Mass>& candidates)
      : row_(row),
        cluster_(cluster),
        candidates_(candidates),
        top_p_(request.top_p),
        most_(max_survivors(request, problem.input.n)),
        all_(list(candidates, most_ < row.length() ? most_ : 1)),
        kept_(survivors_from<Bits>(problem, request, all_.inside ? all_.best : kWorstItem, most_)) {
    if (most_ <= all_.inside) kept_.range.last = candidates.last_winner(all_, most_);
  }

  JAX_TOPK_DEVICE const Survivors<Bits>& so_far() const { return kept_; }
  JAX_TOPK_DEVICE bool needs_nucleus() const { return most_ > 1 && top_p_ < 1; }

  // Leaves the candidates holding every survivor.
  JAX_TOPK_DEVICE const Survivors<Bits>& finish() {
    if (all_.inside == 0) return kept_;
    if (needs_nucleus())
      kept_.range.last = end_of_nucleus(row_, cluster_, candidates_, all_.worst, kept_, top_p_);
    if (kept_.range.last > candidates_.cutoff() && kept_.meets_min_p(candidates_.cutoff()))
      candidates_.widen();
    return kept_;
  }

 private:
  JAX_TOPK_DEVICE static KeyRange list(Candidates<Bits, Mass>& candidates, uint32_t needed) {
    clear(&shared<LogitsStorage>().masses);
    return candidates.fill(needed);
  }

  const Row<Bits>& row_;
  Cluster cluster_;
  Candidates<Bits, Mass>& candidates_;
  float top_p_;
  uint32_t most_;
  KeyRange all_;
  Survivors<Bits> kept_;
};

}  // namespace jax_topk
