// A draw from a nucleus whose end is never found. The luckiest entry wins if less than top_p of the
// mass is ahead of it, and otherwise the luckiest of those that are ahead has its turn. That takes
// 1 - log(top_p) turns on average, and a read for each.
#pragma once

#include "ops/logits/draw.cuh"

namespace jax_topk {

// The luckiest of a thread's entries that reach a score, and a bound on the draws of the rest.
template <typename Bits, typename Noise>
class Contender {
 public:
  JAX_TOPK_DEVICE explicit Contender(const Scorer<Bits, Noise>& scorer) : scorer_(scorer) {}

  JAX_TOPK_DEVICE void start(float least_score) {
    to_beat_ = with_margin(least_score), others_ = drawn(least_score, 0);
    draw_ = kNoDraw, item_ = kWorstItem;
  }

  JAX_TOPK_DEVICE void offer(uint32_t bits, uint32_t position) {
    scorer_.if_it_may_beat(to_beat_, bits, position, [&](KeyIndex draw, KeyIndex item) {
      others_ = min(others_, max(draw, draw_));
      if (draw < draw_) draw_ = draw, item_ = item;
    });
  }
  JAX_TOPK_DEVICE void after_step() const {}

  // Among the items up to `last`: a score's key above one more than the token, or above 0 where
  // the entry is not known.
  JAX_TOPK_DEVICE KeyIndex bid(KeyIndex last) const {
    return item_ <= last && draw_ < others_ ? draw_ + 1 : make_item(key_of(others_), 0);
  }

 private:
  const Scorer<Bits, Noise>& scorer_;
  float to_beat_;
  KeyIndex draw_, item_, others_;
};

// For a row with top-p and no top-k. `listed` is the mass of its candidates.
template <typename Noise, typename Bits>
JAX_TOPK_COLD void draw_by_rejection(const LogitsProblem& problem, Cluster cluster, KeyIndex best,
                                     Mass listed) {
  auto& storage = shared<LogitsStorage>().rejection;
  const Row<Bits> row(problem.input, cluster.row());
  const Request request = request_of(problem, row.number);
  uint32_t most = row.length();
  Survivors<Bits> kept = survivors_from<Bits>(problem, request, best, most);
  const Noise gumbel(problem, row.number);
  const Scorer scorer(row, kept, gumbel);
  Contender own(scorer);

  const float surviving = request.min_p > 0 ? 1 : request.top_p * kept.by_mass.in_bests(listed);
  float least_score = kept.divided(best) + logf(surviving / kExpectedContenders);
  // A second round is rare, and lets every entry contend that is still in the running.
  for (;; least_score = -INFINITY) {
    own.start(least_score);
    offer_row(row, cluster, own);
    while (const uint32_t bid =
               index_of(cluster_best(cluster, own.bid(kept.range.last), storage.bids))) {
      const uint32_t position = bid - 1 - row.index_of_origin;
      const KeyIndex item = row.item(__ldg(row.origin + position), position);
      Mass total = 0, ahead = 0;
      for_each_entry(row, cluster, [&](uint32_t bits, uint32_t at) {
        const Mass weight = kept.by_mass.weight_of_bits(bits);
        total += weight, ahead += row.item(bits, at) < item ? weight : 0;
      });
      const Mass target = nucleus(request.top_p, cluster_sum(cluster, total, storage.total));
      if (cluster_sum(cluster, ahead, storage.ahead) < target) {
        if (cluster.is_leader() && threadIdx.x == 0) problem.tokens[row.number] = bid - 1;
        cluster.start_leaving();
        return cluster.finish_leaving();
      }
      kept.range.last = item - 1;
    }
    cluster.sync();  // The next round's bids take this one's place.
  }
}

}  // namespace jax_topk
