// The draw: the best survivor once noise is added.
#pragma once

#include "ops/logits/gumbel.cuh"
#include "ops/logits/survivors.cuh"

namespace jax_topk {

// With no survivor, every logit is -inf, and the first wins.
constexpr KeyIndex kNoDraw = KeyIndex{~0u} << 32;

JAX_TOPK_DEVICE KeyIndex drawn(float score, uint32_t token) {
  return make_item(key_of_float(score), token);
}

// The best of this thread's listed survivors, as a key above a token.
template <typename Bits, typename Noise>
JAX_TOPK_DEVICE KeyIndex draw_from_list(const Row<Bits>& row,
                                        const Candidates<Bits, Mass>& candidates,
                                        const Survivors<Bits>& kept, const Noise& gumbel) {
  KeyIndex best = kNoDraw;
  candidates.own_list().for_each([&](KeyIndex item) {
    if (!kept.holds(item)) return;
    const uint32_t token = row.position(item) + row.index_of_origin;
    best = min(best, drawn(kept.divided(item) + gumbel.noise(gumbel.tail(token)), token));
  });
  return best;
}

// The same from the whole row. An entry needs no logarithms if its tail shows that it cannot reach
// the warp's best score so far, and no noise at all if no tail would do.
template <typename Bits, typename Noise>
JAX_TOPK_DEVICE KeyIndex draw_from_row(const Row<Bits>& row, Cluster cluster,
                                       const Survivors<Bits>& kept, const Noise& gumbel) {
  constexpr uint32_t kLength = Vector<Bits>::kLength;
  KeyIndex best = kNoDraw;
  float to_beat = -INFINITY;
  const float scale = __fdiv_rn(1, kept.divisor);
  const auto offer = [&](uint32_t bits, uint32_t position) {
    const float logit = kept.by_mass.logit_of_bits(bits);
    const float longest_tail = quick_exp(fmaf(logit, scale, -to_beat));
    if (!(longest_tail >= Noise::kLeastTail)) return;
    if (kept.min_log2_ratio > -INFINITY && !kept.meets_min_p(row.item(bits, position))) return;
    const uint32_t token = position + row.index_of_origin;
    const float tail = gumbel.tail(token);
    if (tail > longest_tail || !kept.holds(row.item(bits, position))) return;
    best = min(best, drawn(__fdiv_rn(logit, kept.divisor) + gumbel.noise(tail), token));
  };
  if (cluster.is_leader()) row.for_each_edge(offer);

  const uint32_t stride = cluster.blocks * blockDim.x;
  const auto load = [&](uint32_t vector) {
    return vector < row.vectors ? __ldg(row.address_of(row.first_vector + vector)) : uint4{};
  };
  uint32_t vector = cluster.block * blockDim.x + threadIdx.x;
  uint4 next = load(vector);
#pragma unroll 1
  for (; vector - lane_id() < row.vectors; vector += stride) {
    const auto entries = Vector<Bits>::of(next);
    next = load(vector + stride);
#pragma unroll
    for (uint32_t place = 0; place < kLength; ++place) {
      if (vector < row.vectors)
        offer(entries[place], (row.first_vector + vector) * kLength + place);
    }
    // A little lower, to allow for all rounding. With no score yet, it is NaN.
    const float score = float_of_key(warp_min(key_of(best)));
    to_beat = fmaxf(to_beat, score - (fabsf(score) + 32) * 0x1p-18f);
  }
  return best;
}

template <typename Bits>
JAX_TOPK_DEVICE void finish_draw(const LogitsProblem& problem, const Row<Bits>& row,
                                 Cluster cluster, KeyIndex own) {
  finish_with_best(cluster, own, shared<LogitsStorage>().best, [&](KeyIndex best) {
    if (lane_id() == 0) problem.tokens[row.number] = index_of(best);
  });
}

}  // namespace jax_topk
