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

// A little lower, to allow for all rounding.
JAX_TOPK_DEVICE float with_margin(float score) { return score - (fabsf(score) + 32) * 0x1p-18f; }

// An entry needs no logarithms if its tail shows that it cannot reach a score, and no noise at all
// if no tail would.
template <typename Bits, typename Noise>
class Scorer {
 public:
  JAX_TOPK_DEVICE Scorer(const Row<Bits>& row, const Survivors<Bits>& kept, const Noise& gumbel)
      : row_(row), kept_(kept), gumbel_(gumbel), scale_(__fdiv_rn(1, kept.divisor)) {}

  // Calls `take(draw, item)` for a survivor. A draw is the key of its score above its token.
  template <typename Take>
  JAX_TOPK_DEVICE void if_it_may_beat(float score, uint32_t bits, uint32_t position,
                                      Take take) const {
    const float logit = kept_.by_mass.logit_of_bits(bits);
    const float longest_tail = quick_exp(fmaf(logit, scale_, -score));
    if (!(longest_tail >= Noise::kLeastTail) || logit < kept_.least) return;
    const uint32_t token = position + row_.index_of_origin;
    const float tail = gumbel_.tail(token);
    if (tail > longest_tail || !kept_.range.holds(row_.item(bits, position))) return;
    take(drawn(__fdiv_rn(logit, kept_.divisor) + gumbel_.noise(tail), token),
         row_.item(bits, position));
  }

 private:
  const Row<Bits>& row_;
  const Survivors<Bits>& kept_;
  const Noise& gumbel_;
  float scale_;
};

// The best draw of a thread so far, of those that could be its warp's.
template <typename Bits, typename Noise>
class Draw {
 public:
  JAX_TOPK_DEVICE Draw(const Row<Bits>& row, const Survivors<Bits>& kept, const Noise& gumbel)
      : scorer_(row, kept, gumbel) {}

  JAX_TOPK_DEVICE KeyIndex best() const { return best_; }

  JAX_TOPK_DEVICE void offer(uint32_t bits, uint32_t position) {
    scorer_.if_it_may_beat(to_beat_, bits, position,
                           [&](KeyIndex draw, KeyIndex) { best_ = min(best_, draw); });
  }

  // With no score yet, the warp's is NaN.
  JAX_TOPK_DEVICE void after_step() {
    to_beat_ = fmaxf(to_beat_, with_margin(float_of_key(warp_min(key_of(best_)))));
  }

 private:
  Scorer<Bits, Noise> scorer_;
  float to_beat_ = -INFINITY;
  KeyIndex best_ = kNoDraw;
};

// Both call `draw.offer` for each entry, and with the whole warp `draw.after_step` after every few.
template <typename Bits, typename AnyDraw>
JAX_TOPK_DEVICE void offer_list(const Row<Bits>& row, SharedList own, const Survivors<Bits>& kept,
                                AnyDraw& draw) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i - lane_id() < own.count; i += blockDim.x) {
    if (i < own.count && kept.range.holds(own.items[i])) {
      const KeyIndex item = own.items[i];
      draw.offer(row.problem.codec.template bits<Bits>(key_of(item)), row.position(item));
    }
    draw.after_step();
  }
}

template <typename Bits, typename AnyDraw>
JAX_TOPK_DEVICE void offer_row(const Row<Bits>& row, Cluster cluster, AnyDraw& draw) {
  constexpr uint32_t kLength = Vector<Bits>::kLength;
  if (cluster.is_leader())
    row.for_each_edge([&](uint32_t bits, uint32_t position) { draw.offer(bits, position); });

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
        draw.offer(entries[place], (row.first_vector + vector) * kLength + place);
    }
    draw.after_step();
  }
}

template <typename Bits>
JAX_TOPK_DEVICE void finish_draw(const LogitsProblem& problem, const Row<Bits>& row,
                                 Cluster cluster, KeyIndex own) {
  finish_with_best(cluster, own, shared<LogitsStorage>().best, [&](KeyIndex best) {
    if (lane_id() == 0) problem.tokens[row.number] = index_of(best);
  });
}

}  // namespace jax_topk
