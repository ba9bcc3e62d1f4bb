// A router in one kernel. A group of lanes turns a token's logits into the keys that the experts
// compete on, strikes out the groups that lose, screens the rest as top_k does, and weighs the
// winners.
#include "ops/route/route.h"

#include "arch/floats.cuh"
#include "ops/route/expert_groups.cuh"
#include "select/screen.cuh"

namespace jax_topk {
namespace {

// Each row has its experts' keys, then its groups', and the scratch that screening needs.
struct RoutePlan : ScreenedPlan {
  int32_t expert_keys, row_keys;
  SharedArray<uint32_t> keys;
  SharedArray<KeyIndex> scratch;
};

template <typename Bits>
struct Token {
  const RouteProblem& problem;
  LaneGroup group;
  int64_t row;
  uint32_t* keys;  // In shared memory, by expert.

  JAX_TOPK_DEVICE const Bits* logits() const {
    return static_cast<const Bits*>(problem.logits) + row * problem.experts;
  }

  JAX_TOPK_DEVICE float logit_of(uint32_t bits) const { return to_float<Bits>(bits, problem.type); }

  JAX_TOPK_DEVICE float greatest(float own) const {
    return float_of_key(
        group.reduce(key_of_float(own), [](uint32_t a, uint32_t b) { return min(a, b); }));
  }

  // The sum is in fixed point, so that it does not depend on how many lanes share the row.
  template <int kEntries>
  JAX_TOPK_DEVICE Scorer softmax_scorer(const LaneKeys<Bits, kEntries>& lane) const {
    constexpr float kUnit = 1ull << 50;
    float most = -INFINITY;
    uint32_t has_nan = 0;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      const float logit = logit_of(lane.keys[i]);
      most = fmaxf(most, logit);
      has_nan |= logit != logit && lane.row_index(i, group.member, group.lanes) < problem.experts;
    }
    most = greatest(most);
    uint64_t sum = 0;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      sum += __float2ull_rn(fmaxf(quick_exp(logit_of(lane.keys[i]) - most) * kUnit, 0));
    }
    sum = group.reduce(sum, [](uint64_t a, uint64_t b) { return a + b; });
    has_nan = group.reduce(has_nan, [](uint32_t a, uint32_t b) { return a | b; });
    return {RouterScore::kSoftmax, most, has_nan || fabsf(most) == INFINITY ? NAN : sum / kUnit};
  }

  template <int kEntries>
  JAX_TOPK_DEVICE void score_keys(LaneKeys<Bits, kEntries>& lane, const Scorer& scorer) const {
    constexpr int kAtOnce = 8;  // More biases in flight would cost resident warps.
    const auto* bias = reinterpret_cast<const uint32_t*>(problem.bias) + row * problem.bias_stride;
    const int biased = problem.bias ? problem.experts : 0;
    const auto expert = [&](int entry) { return lane.row_index(entry, group.member, group.lanes); };
#pragma unroll
    for (int first = 0; first < kEntries; first += kAtOnce) {
      const Vector<uint32_t> biases[] = {load_clipped(bias, expert(first), biased, 0),
                                         load_clipped(bias, expert(first + 4), biased, 0)};
      scorer.with_function([&](auto score) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          uint32_t& key = lane.keys[first + i];
          key = key_of_score(score(logit_of(key)) + __uint_as_float(biases[i / 4][i % 4]));
        }
      });
    }
    if (problem.experts == kEntries * group.lanes) return;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      if (expert(i) >= problem.experts) lane.keys[i] = kOutKey;
    }
  }

  template <int kEntries>
  JAX_TOPK_DEVICE void stage(const LaneKeys<Bits, kEntries>& lane) const {
#pragma unroll
    for (int i = 0; i < kEntries; i += 4) {
      *reinterpret_cast<uint4*>(keys + lane.row_index(i, group.member, group.lanes)) = {
          lane.keys[i], lane.keys[i + 1], lane.keys[i + 2], lane.keys[i + 3]};
    }
    __syncwarp();
  }

  template <int kEntries>
  JAX_TOPK_DEVICE const KeyIndex* choose(ScreenedPlan plan, KeyIndex* scratch) const {
    LaneKeys<uint32_t, kEntries> lane;
#pragma unroll
    for (int first = 0; first < kEntries; first += 4) {
      const uint32_t* place = keys + lane.row_index(first, group.member, group.lanes);
      const auto staged = Vector<uint32_t>::of(*reinterpret_cast<const uint4*>(place));
#pragma unroll
      for (int i = 0; i < 4; ++i) lane.keys[first + i] = staged[i];
    }
    const auto fetch = [&](uint32_t expert) { return keys[expert]; };
    const KeyIndex* best =
        screen(lane, problem.k, problem.k, fetch, KeyCodec{}, plan, group, scratch);
    __syncwarp();
    return best;
  }

  // Normalised weights are a softmax of the scores' logarithms, which cannot come to 0 / 0.
  // Scores that the model gave may be negative, so they are summed as they are.
  JAX_TOPK_DEVICE void write(const KeyIndex* best, const Scorer& scorer) const {
    float* weights = reinterpret_cast<float*>(keys);
    const bool is_given = problem.score == RouterScore::kIdentity;
    float most = -INFINITY, sum = 1;
#pragma unroll 1
    for (int place = group.member; place < problem.k; place += group.lanes) {
      const float logit = logit_of(__ldg(logits() + index_of(best[place])));
      weights[place] = is_given            ? logit
                       : problem.normalize ? scorer.log_score(logit)
                                           : scorer.score(logit);
      most = fmaxf(most, weights[place]);
    }
    if (problem.normalize && !is_given) {
      most = greatest(most);
#pragma unroll 1
      for (int place = group.member; place < problem.k; place += group.lanes) {
        weights[place] = weights[place] == most ? 1 : expf(weights[place] - most);
      }
    }
    if (problem.normalize) {
      __syncwarp();
      sum = 0;  // Every lane adds them all, in one order whatever the number of lanes.
#pragma unroll 4
      for (int place = 0; place < problem.k; ++place) sum += weights[place];
    }
    if (group.row != row) return;
#pragma unroll 1
    for (int place = group.member; place < problem.k; place += group.lanes) {
      problem.weights[row * problem.k + place] =
          (sum == 0 ? 0 : weights[place] / sum) * problem.scale;
      problem.chosen[row * problem.k + place] = index_of(best[place]);
    }
  }
};

template <typename Bits, int kEntries>
__global__ void __launch_bounds__(kLaneGroupThreads)
    route(const __grid_constant__ RouteProblem problem, RoutePlan plan) {
  const LaneGroup group(plan.row_lanes);
  uint32_t* keys = plan.keys.data() + group.row_in_block * plan.row_keys;
  KeyIndex* scratch = plan.scratch.data() + group.row_in_block * screening_items(problem.k);
  // Spare lanes repeat the last row.
  const Token<Bits> token{problem, group, min(group.row, problem.rows - 1), keys};
  const bool drops_groups = problem.top_groups < problem.groups;
  const bool competes_on_scores = problem.bias || drops_groups;
  const bool needs_softmax =
      problem.score == RouterScore::kSoftmax && (competes_on_scores || !problem.normalize);

  LaneKeys<Bits, kEntries> lane;  // Plain bits at first, with the worst NaN past the last expert.
  lane.load(token.logits(), problem.experts, KeyCodec{}, group.member, group.lanes);
  const Scorer scorer = needs_softmax ? token.softmax_scorer(lane) : Scorer{problem.score};
  if (competes_on_scores) {
    token.score_keys(lane, scorer);
  } else {
#pragma unroll
    for (int i = 0; i < kEntries; ++i) lane.keys[i] = flip_float<Bits>(lane.keys[i]);
  }
  token.stage(lane);
  if (drops_groups && problem.experts / problem.groups % 4 == 0) {
    strike_out_losers<4>(problem, group, keys, keys + plan.expert_keys);
  } else if (drops_groups) {
    strike_out_losers<1>(problem, group, keys, keys + plan.expert_keys);
  }
  token.write(token.template choose<kEntries>(plan, scratch), scorer);
}

}  // namespace

void launch_route(Stream& stream, const RouteProblem& problem, const DeviceLimits& device) {
  static_assert(2 * kScreenedGroupSize * kRouteMaxK <= 32 * 32 && kRouteMaxExperts <= 32 * 32);
  const int places = max(problem.experts, 2 * kScreenedGroupSize * problem.k);
  RoutePlan plan{
      *plan_screened(problem.rows, places, problem.k, device, tuning_for(device, kRouteTuning))};
  // The spare vector for each lane keeps neighbouring rows on different banks.
  plan.expert_keys = (plan.lane_entries + 4) * plan.row_lanes;
  plan.row_keys = plan.expert_keys + round_up(problem.groups, 4);
  LaunchShape shape = lane_group_launch(problem.rows, plan.row_lanes);
  append(plan.keys, shape.threads / plan.row_lanes * plan.row_keys, shape.shared_bytes);
  append(plan.scratch, shape.threads / plan.row_lanes * screening_items(problem.k),
         shape.shared_bytes);
  with_element_bits(bytes_of(problem.type), [&](auto bits) {
    using Bits = decltype(bits);
    const auto kernel = plan.lane_entries == 8    ? route<Bits, 8>
                        : plan.lane_entries == 16 ? route<Bits, 16>
                                                  : route<Bits, 32>;
    stream.launch(kernel, shape, problem, plan);
  });
}

}  // namespace jax_topk
