// Top-k for k = 1, as in greedy decoding: every thread keeps its best item, and nothing else.
#include "ops/top_k/plan.cuh"
#include "select/collect.cuh"

namespace jax_topk {
namespace {

template <typename Bits>
JAX_TOPK_DEVICE KeyIndex best_of_thread(const Row<Bits>& row, Cluster cluster) {
  constexpr uint32_t kLength = Vector<Bits>::kLength;
  KeyIndex best = kWorstItem;
  const auto visit = [&](const Vector<Bits>& entries, uint32_t position) {
    uint32_t keys[kLength], least = ~0u, first = kLength - 1;
#pragma unroll
    for (uint32_t place = 0; place < kLength; ++place) {
      least = min(least, keys[place] = row.problem.codec.template key<Bits>(entries[place]));
    }
    if (least > key_of(best)) return;
#pragma unroll
    for (int place = kLength - 2; place >= 0; --place) {
      if (keys[place] == least) first = place;
    }
    best = min(best, make_item(least, (position + first) << row.spread));
  };
  for_each_vector(row, cluster, visit,
                  [&](uint32_t bits, uint32_t position) { best = row.item(bits, position); });
  return best;
}

template <typename Bits>
__global__ void __launch_bounds__(1024) best_top_k(TopKProblem problem, BestPlan plan) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, cluster.row());
  finish_with_best(cluster, best_of_thread(row, cluster), shared<WarpResults>(),
                   [&](KeyIndex best) {
                     if (lane_id() == 0 && row.winners) row.write(0, best);
                     row.pad(lane_id(), 32);
                   });
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const BestPlan& plan) {
  with_element_bits(problem.element_bytes, [&](auto bits) {
    stream.launch(best_top_k<decltype(bits)>, plan.launch(problem.rows), problem, plan);
  });
}

}  // namespace jax_topk
