// A router in one kernel. A group of lanes stages a token's keys in shared memory, turns them into
// the keys that the experts compete on, screens those as top_k does, and weighs the winners.
#include "moe/route.h"

#include "bitonic/screen.cuh"
#include "pieces/floats.cuh"

namespace jax_topk {
namespace {

constexpr uint32_t kOutKey = ~0u;  // For experts of a group that lost, and places past the last.
constexpr uint32_t kNanKey = kOutKey - 1;

// The spare vector for each lane keeps neighbouring rows on different banks.
JAX_TOPK_SHARED int staged_words(ScreenedPlan plan) {
  return (plan.lane_entries + 4) * plan.row_lanes;
}

JAX_TOPK_SHARED int shared_bytes_per_row(const RouteSettings& settings, ScreenedPlan plan) {
  return 4 * (staged_words(plan) + round_up(settings.groups, 4));
}

// Adding zero makes -0 tie with +0.
JAX_TOPK_DEVICE uint32_t key_of_score(float score) {
  return score == score ? key_of_float(score + 0.0f) : kNanKey;
}

JAX_TOPK_DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

struct Scorer {
  RouterScore kind;
  float most = 0, sum = 1;  // Of a softmax.

  JAX_TOPK_DEVICE float score(float logit) const {
    if (kind == RouterScore::kSqrtSoftplus) return sqrtf(softplus(logit));
    const bool is_softmax = kind == RouterScore::kSoftmax;
    const float power = expf(is_softmax ? logit - most : -logit);
    return (is_softmax ? power : 1) / (is_softmax ? sum : 1 + power);
  }

  // Up to a constant. It stays finite where the score underflows.
  JAX_TOPK_DEVICE float log_score(float logit) const {
    if (kind == RouterScore::kSoftmax) return logit;
    if (kind == RouterScore::kSigmoid) return -softplus(-logit);
    return 0.5f * (logit < -20 ? logit : logf(softplus(logit)));
  }
};

template <typename Bits>
struct Token {
  const RouteProblem& problem;
  LaneGroup group;
  int64_t row;
  uint32_t* keys;  // In shared memory, by expert.
  KeyCodec codec;

  JAX_TOPK_DEVICE const Bits* logits() const {
    return static_cast<const Bits*>(problem.logits) + row * problem.experts;
  }

  template <int kEntries>
  JAX_TOPK_DEVICE void stage_logits() const {
    LaneKeys<Bits, kEntries> lane;
    lane.load(logits(), problem.experts, codec, group.member, group.lanes);
#pragma unroll
    for (int i = 0; i < kEntries; i += 4) {
      *reinterpret_cast<uint4*>(keys + lane.index_of(i, group.member, group.lanes)) = {
          lane.keys[i], lane.keys[i + 1], lane.keys[i + 2], lane.keys[i + 3]};
    }
    __syncwarp();
  }

  // Calls `visit(expert, logit)` for this lane's share of the staged logits.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each_logit(Visit visit) const {
#pragma unroll 1
    for (int first = 4 * group.member; first < problem.experts; first += 4 * group.lanes) {
      const auto staged = Vector<uint32_t>::of(*reinterpret_cast<const uint4*>(keys + first));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i >= problem.experts) break;
        visit(first + i, to_float<Bits>(codec.bits<Bits>(staged[i]), problem.type));
      }
    }
  }

  JAX_TOPK_DEVICE Scorer softmax_scorer() const {
    float most = -INFINITY, sum = 0;
    for_each_logit([&](int, float logit) { most = fmaxf(most, logit); });
    most = group.reduce(most, [](float a, float b) { return fmaxf(a, b); });
    for_each_logit([&](int, float logit) { sum += expf(logit - most); });
    return {RouterScore::kSoftmax, most, group.reduce(sum, [](float a, float b) { return a + b; })};
  }

  JAX_TOPK_DEVICE void stage_scores(const Scorer& scorer, int places) const {
    const float* bias = problem.bias ? problem.bias + row * problem.bias_stride : nullptr;
    for_each_logit([&](int expert, float logit) {
      keys[expert] = key_of_score(scorer.score(logit) + (bias ? __ldg(bias + expert) : 0));
    });
    __syncwarp();
    if constexpr (sizeof(Bits) == 2) {  // Their filler is no worse than a score's key.
      for (int i = problem.experts + group.member; i < places; i += group.lanes) keys[i] = kOutKey;
      __syncwarp();
    }
  }

  // Shows a lane the keys of one group. Lanes start at different places, to spread the banks.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each_in_group(int number, Visit visit) const {
    const int size = problem.experts / problem.groups;
    uint32_t* own = keys + number * size;
    int place = lane_id() % size;
#pragma unroll 4
    for (int i = 0; i < size; ++i, place = place + 1 == size ? 0 : place + 1) visit(own[place]);
  }

  JAX_TOPK_DEVICE void drop_losing_groups(uint32_t* group_keys) const {
#pragma unroll 1
    for (int number = group.member; number < problem.groups; number += group.lanes) {
      uint32_t first = kOutKey, second = kOutKey;
      for_each_in_group(number, [&](uint32_t key) {
        second = lesser(second, greater(first, key));
        first = lesser(first, key);
      });
      group_keys[number] =
          problem.sums_top_two ? key_of_score(float_of_key(first) + float_of_key(second)) : first;
    }
    __syncwarp();
#pragma unroll 1
    for (int number = group.member; number < problem.groups; number += group.lanes) {
      int ahead = 0;
#pragma unroll 4
      for (int other = 0; other < problem.groups; ++other) {
        ahead += group_keys[other] < group_keys[number] + (other < number);
      }
      if (ahead >= problem.top_groups)
        for_each_in_group(number, [](uint32_t& key) { key = kOutKey; });
    }
    __syncwarp();
  }

  template <int kEntries>
  JAX_TOPK_DEVICE const Word* choose(ScreenedPlan plan, Word* scratch) const {
    LaneKeys<uint32_t, kEntries> lane;
#pragma unroll
    for (int first = 0; first < kEntries; first += 4) {
      const uint32_t* place = keys + lane.index_of(first, group.member, group.lanes);
      const auto staged = Vector<uint32_t>::of(*reinterpret_cast<const uint4*>(place));
#pragma unroll
      for (int i = 0; i < 4; ++i) lane.keys[first + i] = staged[i];
    }
    const auto fetch = [&](uint32_t expert) { return keys[expert]; };
    const Word* best = screen(lane, problem.k, problem.k, fetch, KeyCodec{}, plan, group, scratch);
    __syncwarp();
    return best;
  }

  // Normalised weights are a softmax of the scores' logarithms, which cannot come to 0 / 0.
  JAX_TOPK_DEVICE void write(const Word* best, const Scorer& scorer) const {
    float* weights = reinterpret_cast<float*>(keys);
    float most = -INFINITY, sum = 1;
#pragma unroll 1
    for (int place = group.member; place < problem.k; place += group.lanes) {
      const float logit =
          to_float<Bits>(__ldg(logits() + static_cast<uint32_t>(best[place])), problem.type);
      weights[place] = problem.normalize ? scorer.log_score(logit) : scorer.score(logit);
      most = fmaxf(most, weights[place]);
    }
    if (problem.normalize) {
      most = group.reduce(most, [](float a, float b) { return fmaxf(a, b); });
      sum = 0;
#pragma unroll 1
      for (int place = group.member; place < problem.k; place += group.lanes) {
        sum += weights[place] = weights[place] == most ? 1 : expf(weights[place] - most);
      }
      sum = group.reduce(sum, [](float a, float b) { return a + b; });
    }
    if (group.row != row) return;
#pragma unroll 1
    for (int place = group.member; place < problem.k; place += group.lanes) {
      problem.weights[row * problem.k + place] = weights[place] / sum * problem.scale;
      problem.chosen[row * problem.k + place] = static_cast<int32_t>(best[place]);
    }
  }
};

template <typename Bits, int kEntries>
__global__ void __launch_bounds__(kBitonicThreads)
    route(const __grid_constant__ RouteProblem problem, ScreenedPlan plan) {
  const LaneGroup group(plan.row_lanes);
  const int staged_bytes = shared_bytes_per_row(problem, plan);
  auto* keys = reinterpret_cast<uint32_t*>(shared_memory() + group.row_in_block * staged_bytes);
  auto* scratch =
      reinterpret_cast<Word*>(shared_memory() + kBitonicThreads / plan.row_lanes * staged_bytes +
                              group.row_in_block * screening_bytes(problem.k));
  // All floats have the same codec but for their width. Spare lanes repeat the last row.
  const KeyCodec codec =
      make_codec(sizeof(Bits) == 2 ? ElementType::kBfloat16 : ElementType::kFloat32, true);
  const Token<Bits> token{problem, group, lesser(group.row, problem.rows - 1), keys, codec};
  const bool competes_on_scores = problem.bias || problem.groups;
  const bool needs_softmax =
      problem.score == RouterScore::kSoftmax && (competes_on_scores || !problem.normalize);

  token.template stage_logits<kEntries>();
  const Scorer scorer = needs_softmax ? token.softmax_scorer() : Scorer{problem.score};
  if (competes_on_scores) token.stage_scores(scorer, kEntries * group.lanes);
  if (problem.groups) token.drop_losing_groups(keys + staged_words(plan));
  token.write(token.template choose<kEntries>(plan, scratch), scorer);
}

// The number of rows has no say, so that a row's sums do not depend on the batch.
ScreenedPlan plan_route(const RouteSettings& settings) {
  const int places = greater(settings.experts, 2 * kScreenedGroupSize * settings.k);
  const int lane_entries =
      power_of_two_within(ceil_div(places, clamped(settings.k / 2, 8, 32)), 8, 32);
  const TopKShape shape{1, places, settings.k, 4};
  return std::get<ScreenedPlan>(*plan_screened(shape, lane_entries));
}

}  // namespace

void launch_route(Stream& stream, const RouteProblem& problem) {
  static_assert(2 * kScreenedGroupSize * kRouteMostK <= 32 * 32 && kRouteMostExperts <= 32 * 32);
  const ScreenedPlan plan = plan_route(problem);
  const int row_bytes = shared_bytes_per_row(problem, plan) + screening_bytes(problem.k);
  with_element_bits(bytes_of(problem.type), [&](auto bits) {
    using Bits = decltype(bits);
    const auto kernel = plan.lane_entries == 8    ? route<Bits, 8>
                        : plan.lane_entries == 16 ? route<Bits, 16>
                                                  : route<Bits, 32>;
    stream.launch(kernel, lane_group_launch(problem.rows, plan.row_lanes, row_bytes), problem,
                  plan);
  });
}

}  // namespace jax_topk
