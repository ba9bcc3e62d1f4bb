// Top-k for k = 1, as in greedy decoding: every thread keeps its best word, and nothing else.
#include "collectives/cluster_best.cuh"
#include "ops/top_k/top_k.h"
#include "select/filter.cuh"

namespace jax_topk {
namespace {

template <typename Bits>
JAX_TOPK_DEVICE Word best_of_thread(const Row<Bits>& row, Team team) {
  constexpr uint32_t kLength = Tile<Bits>::kLength;
  TileReader<Bits> reader(row, team.block, team.blocks);
  Word best = kWorstWord;
  if (team.is_leader()) {
    row.for_each_edge([&](uint32_t bits, uint32_t position) { best = row.word(bits, position); });
  }
  reader.for_each([&](const Tile<Bits>& tile) {
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
      if (!row.has_vector(tile.vector(depth))) continue;
      uint32_t keys[kLength], least = ~0u;
#pragma unroll
      for (uint32_t place = 0; place < kLength; ++place) {
        keys[place] = row.problem.codec.template key<Bits>(tile.entries[depth][place]);
        least = lesser(least, keys[place]);
      }
      if (least > high_half(best)) continue;
      uint32_t first = kLength - 1;
#pragma unroll
      for (int place = kLength - 2; place >= 0; --place) {
        if (keys[place] == least) first = place;
      }
      best = lesser(best, make_word(least, (tile.vector(depth) * kLength + first) << row.spread));
    }
  });
  return best;
}

template <typename Bits>
__global__ void __launch_bounds__(1024) best_top_k(TopKProblem problem, BestPlan plan) {
  const Team team = Team::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, team.row());
  Word* of_warp = reinterpret_cast<Word*>(shared_memory());
  with_team_best(best_of_thread(row, team), team, of_warp, [&](Word best) {
    if (lane_id() == 0 && row.winners) row.write(0, best);
    row.pad(lane_id(), 32);
  });
  team.start_leaving();
  team.finish_leaving();
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const BestPlan& plan) {
  const LaunchShape shape{dim3(static_cast<unsigned>(problem.rows * plan.cluster_blocks)),
                          plan.threads, 32 * sizeof(Word), plan.cluster_blocks};
  with_element_bits(problem.element_bytes, [&](auto bits) {
    stream.launch(best_top_k<decltype(bits)>, shape, problem, plan);
  });
}

}  // namespace jax_topk
