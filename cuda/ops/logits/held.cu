// filter_logits, sample and log_probs for rows that stay in registers.
#include "ops/logits/draw.cuh"
#include "ops/logits/held_row.cuh"
#include "ops/logits/log_probs.cuh"

namespace jax_topk {
namespace {

constexpr int kFewEntries = 8, kManyEntries = 32;  // For each thread.
constexpr int kMaxHolders = 256;

template <int kEntries, int kWords>
__global__ void __launch_bounds__(kMaxHolders)
    filter_or_draw_held(const __grid_constant__ LogitsProblem problem, uint32_t holders) {
  const Request request = request_of(problem, Holders(holders).row_within(problem.input.rows));
  HeldRow<kEntries> row(problem, holders);
  const HeldSurvivors kept = find_survivors<true>(problem, request, row);
  const float divisor = divisor_for(request, float_of_key(key_of(kept.best)));
  if constexpr (kWords != kFilterWords) {
    const Gumbel<kWords == kWideDrawWords> gumbel(problem, row.number);
    KeyIndex best = kNoDraw;
    for (uint32_t left = kept.entries; left;) {
      const uint32_t token = row.token(pop_lowest_bit(left));
      const float score = divided_if(true, row.logit_at(token), divisor);
      best = min(best, drawn(score + gumbel.noise(gumbel.tail(token)), token));
    }
    best = row.holders.best(best);
    if (row.exists() && row.holders.member == 0) problem.tokens[row.number] = index_of(best);
  } else {
    float* next = problem.filtered + row.number * problem.input.n + row.holders.member;
    const uint32_t present = row.exists() ? row.entries_before(problem.input.n) : 0;
    row.for_each([&](uint32_t entry, uint32_t key) {
      const float result = divided_if(kept.entries >> entry & 1, float_of_key(key), divisor);
      if (present >> entry & 1) *next = result;
      next += row.holders.count;
    });
  }
}

// The survivors are a prefix of the ranking, so a rank tells what is among them.
template <int kEntries, bool kIsRanked>
__global__ void __launch_bounds__(kMaxHolders)
    log_probs_held(const __grid_constant__ LogProbsProblem problem, uint32_t holders) {
  const int64_t number = Holders(holders).row_within(problem.input.rows);
  const Request request = request_of(problem, number);
  const uint32_t token = problem.word(Word::kToken, number);
  HeldRow<kEntries> row(problem, holders);
  const bool is_token = token < uint32_t(problem.input.n);
  const float chosen = row.logit_at(is_token ? token : 0);
  const HeldSurvivors kept = find_survivors<kIsRanked>(problem, request, row);

  const uint32_t earlier = row.entries_before(is_token ? token : 0), own = key_of_float(chosen);
  const uint32_t ahead = __popc(row.up_to(own - 1) | (row.up_to(own) & earlier));
  Mass mass = 0;
  row.for_each([&](uint32_t entry, uint32_t key) {
    if (kept.entries >> entry & 1) mass += kept.by_mass.mass(float_of_key(key));
  });
  const LogProbOf log_prob_of{float_of_key(key_of(kept.best)), request.temperature,
                              kept.by_mass.in_bests(row.holders.sum(mass))};
  const uint64_t counts = row.holders.sum(make_item(__popc(kept.entries), ahead));
  const auto log_prob = [&](float logit, uint32_t rank) {
    if (kept.is_alone) return rank == 0 ? 0 : -INFINITY;
    return rank < key_of(counts) ? log_prob_of(logit) : -INFINITY;
  };
  const bool writes = row.exists() && row.holders.member == 0;
  if (writes) {
    problem.chosen[number] = is_token ? log_prob(chosen, index_of(counts)) : -INFINITY;
    problem.rank[number] = is_token ? int32_t(index_of(counts)) : -1;
  }

  KeyIndex item = kept.best;
  uint32_t left = ~0u;
#pragma unroll 1
  for (uint32_t place = 0;; item = row.best_of(left)) {
    if (writes)
      write_top(problem, number, place, log_prob(float_of_key(key_of(item)), place),
                index_of(item));
    if (++place == problem.num_top) break;
    left &= ~row.entry_of(index_of(item));
  }
}

struct HeldPlan {
  bool holds_few;
  uint32_t holders;
  LaunchShape shape;
};

HeldPlan plan_held(const LogitsProblem& problem, bool is_bound_by_memory,
                   const DeviceLimits& device) {
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  const TopKShape& input = problem.input;
  const int64_t idle =
      clamp<int64_t>(tuning.idle_lanes_per_row(input.rows, device), 1, kMaxHolders);
  const bool holds_few =
      input.n <= idle * kFewEntries || (is_bound_by_memory && input.n <= tuning.max_thinly_held);
  const int holders = ceil_power_of_two(ceil_div(input.n, holds_few ? kFewEntries : kManyEntries));
  if (holders <= 32) return {holds_few, uint32_t(holders), lane_group_launch(input.rows, holders)};
  return {holds_few, uint32_t(holders), {unsigned(input.rows), holders, sizeof(Holders::Storage)}};
}

}  // namespace

void launch_held_logits(Stream& stream, const LogitsProblem& problem, const DeviceLimits& device) {
  const HeldPlan plan = plan_held(problem, problem.filtered != nullptr, device);
  with_kernel_types(problem, [&](auto, auto words) {
    stream.launch(plan.holds_few ? filter_or_draw_held<kFewEntries, words>
                                 : filter_or_draw_held<kManyEntries, words>,
                  plan.shape, problem, plan.holders);
  });
}

void launch_held_log_probs(Stream& stream, const LogProbsProblem& problem, bool has_ranked_rows,
                           const DeviceLimits& device) {
  const HeldPlan plan = plan_held(problem, !has_ranked_rows, device);
  const auto many =
      has_ranked_rows ? log_probs_held<kManyEntries, true> : log_probs_held<kManyEntries, false>;
  const auto few =
      has_ranked_rows ? log_probs_held<kFewEntries, true> : log_probs_held<kFewEntries, false>;
  stream.launch(plan.holds_few ? few : many, plan.shape, problem, plan.holders);
}

}  // namespace jax_topk
