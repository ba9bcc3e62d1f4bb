// The best of the words that a team's threads hold.
#pragma once

#include "collectives/cluster.cuh"
#include "select/row.cuh"

namespace jax_topk {

JAX_TOPK_DEVICE Word warp_best(Word word) {
  const uint32_t key = warp_min(high_half(word));
  return make_word(key, warp_min(high_half(word) == key ? low_half(word) : ~0u));
}

// The leader's first warp calls `use(best)`. `of_warp` is shared memory, a word for each warp.
template <typename Use>
JAX_TOPK_DEVICE void with_team_best(Word best, Team team, Word* of_warp, Use use) {
  best = warp_best(best);
  if (lane_id() == 0) of_warp[warp_id()] = best;
  team.publish();
  if (!team.is_leader() || warp_id() > 0) return;
  for (uint32_t i = lane_id(); i < team.blocks * warp_count(); i += 32) {
    best =
        lesser(best, team.read(of_warp + (i >> (__ffs(team.blocks) - 1)), i & (team.blocks - 1)));
  }
  use(warp_best(best));
}

}  // namespace jax_topk
