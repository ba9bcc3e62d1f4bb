// A draw from a nucleus whose end is never found. The luckiest entry wins if less than top_p of the
// mass is ahead of it, and otherwise the luckiest of those that are ahead has its turn. That takes
// 1 - log(top_p) turns on average.
#pragma once

#include "ops/logits/draw.cuh"

namespace jax_topk {

// The luckiest of a thread's entries that reach a score, and a bound on the scores of the rest.
template <typename Bits, typename Noise>
class Contender {
 public:
  JAX_TOPK_DEVICE Contender(const Scorer<Bits, Noise>& scorer, float least_score)
      : scorer_(scorer), least_score_(least_score) {
    restart();
  }

  JAX_TOPK_DEVICE void restart() {
    others_ = key_of_float(least_score_), draw_ = kNoDraw, item_ = kWorstItem;
  }

  JAX_TOPK_DEVICE void offer(uint32_t bits, uint32_t position) {
    scorer_.if_it_may_beat(with_margin(least_score_), bits, position,
                           [&](KeyIndex draw, KeyIndex item) {
                             others_ = min(others_, key_of(max(draw, draw_)));
                             if (draw < draw_) draw_ = draw, item_ = item;
                           });
  }
  JAX_TOPK_DEVICE void after_step() const {}

  // Among the items up to `last`: a score's key above one more than the token, or above 0 where
  // the entry is not known.
  JAX_TOPK_DEVICE KeyIndex bid(KeyIndex last) const {
    return item_ <= last && key_of(draw_) < others_ ? draw_ + 1 : make_item(others_, 0);
  }

 private:
  const Scorer<Bits, Noise>& scorer_;
  float least_score_;
  uint32_t others_;
  KeyIndex draw_, item_;
};

struct Weighed {
  Mass total = 0, ahead = 0;
};

// Whether the entries after the list seem to hold so much that the nucleus goes on among them.
template <typename Bits>
JAX_TOPK_DEVICE bool seems_flat(const Row<Bits>& row, const ByMass<Bits>& by_mass, KeyIndex cutoff,
                                Mass listed, float top_p) {
  const float unlisted = kFlatTailShare * row.length() * static_cast<float>(by_mass.weight(cutoff));
  return unlisted * top_p > listed * (1 - top_p);
}

// `kept` is as top-k left it, and `candidates` are listed. False, which is rare, if the winner is
// an entry that no thread holds.
template <typename Noise, typename Bits>
JAX_TOPK_DEVICE bool draw_by_rejection(const LogitsProblem& problem, const Request& request,
                                       const Row<Bits>& row, Cluster cluster,
                                       const Candidates<Bits, Mass>& candidates,
                                       const Survivors<Bits>& kept) {
  auto& storage = shared<LogitsStorage>().rejection;
  const SharedList list = candidates.own_list();
  const auto weigh_list = [&](KeyIndex last) {
    Mass own = 0;
    list.for_each([&](KeyIndex item) {
      if (ItemRange{kept.range.first, last}.holds(item)) own += kept.by_mass.weight(item);
    });
    return own;
  };
  const Mass listed = cluster_sum(cluster, weigh_list(kept.range.last), storage.total);
  const bool has_all = kept.range.last <= candidates.cutoff();
  bool is_flat =
      !has_all && seems_flat(row, kept.by_mass, candidates.cutoff(), listed, request.top_p);

  // So many survivors are expected to reach this score, if not more.
  const float surviving = request.min_p > 0 ? 1 : request.top_p * kept.by_mass.in_bests(listed);
  const Noise gumbel(problem, row.number);
  const Scorer scorer(row, kept, gumbel);
  Contender own(scorer, kept.divided(kept.range.first) + logf(surviving / kExpectedContenders));
  if (!is_flat) offer_list(row, list, kept, own);

  Mass target = has_all ? nucleus(request.top_p, listed) : 0;
  KeyIndex last = kept.range.last;
  for (bool reads_row = is_flat;;) {
    if (reads_row) own.restart(), offer_row(row, cluster, own);
    const uint32_t bid = index_of(cluster_best(cluster, own.bid(last), storage.bids));
    if (bid == 0) return false;
    const uint32_t position = bid - 1 - row.index_of_origin;
    const KeyIndex item = row.item(__ldg(row.origin + position), position);

    Weighed mass;
    if (is_flat || target == 0) {
      for_each_entry(row, cluster, [&](uint32_t bits, uint32_t at) {
        const Mass weight = kept.by_mass.weight_of_bits(bits);
        mass.total += weight, mass.ahead += row.item(bits, at) < item ? weight : 0;
      });
    } else if (item > kept.range.first) {
      mass.ahead = weigh_list(item - 1);
    }
    if (target == 0)
      target = nucleus(request.top_p, cluster_sum(cluster, mass.total, storage.total));
    const bool is_inside = cluster_sum(cluster, mass.ahead, storage.ahead) < target;
    reads_row = !is_flat && listed < target;
    is_flat |= reads_row;
    if (!is_inside) last = item - 1;
    if (!is_inside || reads_row) continue;
    if (cluster.is_leader() && threadIdx.x == 0) problem.tokens[row.number] = bid - 1;
    cluster.start_leaving();
    cluster.finish_leaving();
    return true;
  }
}

}  // namespace jax_topk
