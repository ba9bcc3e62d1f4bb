// filter_logits and sample for rows so short that a few lanes can compare all pairs of entries.
#include "collectives/lane_group.cuh"
#include "ops/logits/draw.cuh"

namespace jax_topk {
namespace {

struct Entry {
  KeyIndex item;
  Mass weight;
};

// A group's row, in shared memory. Every lane of a warp must call its collective functions.
class ShortRow {
 public:
  JAX_TOPK_DEVICE ShortRow(LaneGroup group, int n)
      : group_(group), n_(n), entries_(&shared<Entry>() + group.row_in_block * (n | 1)) {}

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
#pragma unroll 1
    for (int token = group_.member; token < n_; token += group_.lanes)
      visit(entries_[token], token);
  }

  JAX_TOPK_DEVICE KeyIndex best_of(KeyIndex own) const {
    return group_.reduce(own, [](KeyIndex a, KeyIndex b) { return min(a, b); });
  }

  // Gives each entry `weight(item)`, and returns their sum.
  template <typename Weigh>
  JAX_TOPK_DEVICE Mass weigh(Weigh weight) const {
    Mass sum = 0;
    __syncwarp();
    for_each([&](Entry& entry, int) { sum += entry.weight = weight(entry.item); });
    __syncwarp();
    return group_.reduce(sum, [](Mass a, Mass b) { return a + b; });
  }

  // The last item of `range` with less than `target` ahead of it.
  JAX_TOPK_DEVICE KeyIndex threshold(ItemRange range, Mass target) const {
    KeyIndex last = 0;
    for_each([&](const Entry& own, int) {
      Mass ahead = 0;
#pragma unroll 4
      for (int i = 0; i < n_; ++i) ahead += entries_[i].item < own.item ? entries_[i].weight : 0;
      if (ahead < target && range.holds(own.item)) last = max(last, own.item);
    });
    return ~best_of(~last);
  }

 private:
  LaneGroup group_;
  int n_;
  Entry* entries_;
};

template <typename Bits>
JAX_TOPK_DEVICE Survivors<Bits> find_survivors(const LogitsProblem& problem, const Request& request,
                                               const ShortRow& row, KeyIndex best) {
  uint32_t most = max_survivors(request, problem.input.n);
  Survivors<Bits> kept = survivors_from<Bits>(problem, request, best, most);
  if (most == 1 && best != kWorstItem) kept.range.last = best;
  const bool has_top_k = most > 1 && most < problem.input.n;
  if (__any_sync(kAllLanes, has_top_k)) {
    row.weigh([&](KeyIndex item) { return kept.range.holds(item); });
    kept.range.last = row.threshold(kept.range, most);
  }
  const bool has_top_p = most > 1 && request.top_p < 1;
  if (__any_sync(kAllLanes, has_top_p)) {
    const Mass total = row.weigh(
        [&](KeyIndex item) { return kept.range.holds(item) ? kept.by_mass.weight(item) : 0; });
    const KeyIndex last = row.threshold(kept.range, has_top_p ? nucleus(request.top_p, total) : 0);
    if (has_top_p) kept.range.last = last;
  }
  return kept;
}

template <typename Bits, int kWords>
__global__ void __launch_bounds__(kLaneGroupThreads)
    filter_or_draw_short(const __grid_constant__ LogitsProblem problem, int row_lanes) {
  const TopKProblem& input = problem.input;
  const LaneGroup group(row_lanes);
  const int64_t number = min(group.row, input.rows - 1);
  const Request request = request_of(problem, number);
  const Bits* logits = input.entries<Bits>(number, {0, input.n});
  const ShortRow row(group, input.n);
  KeyIndex best = kWorstItem;
  row.for_each([&](Entry& entry, int token) {
    entry.item = make_item(input.codec.key<Bits>(__ldg(logits + token)), token);
    if (drawable_items<Bits>(input.codec).holds(entry.item)) best = min(best, entry.item);
  });
  const Survivors<Bits> kept = find_survivors<Bits>(problem, request, row, row.best_of(best));

  if constexpr (kWords != kFilterWords) {
    const Gumbel<kWords == kWideDrawWords> gumbel(problem, number);
    best = kNoDraw;
    row.for_each([&](const Entry& entry, int token) {
      if (!kept.holds(entry.item)) return;
      best = min(best, drawn(kept.divided(entry.item) + gumbel.noise(gumbel.tail(token)), token));
    });
    best = row.best_of(best);
    if (group.row == number && group.member == 0) problem.tokens[number] = index_of(best);
  } else if (group.row == number) {
    row.for_each([&](const Entry& entry, int token) {
      problem.filtered[number * input.n + token] =
          kept.holds(entry.item) ? kept.divided(entry.item) : -INFINITY;
    });
  }
}

}  // namespace

void launch_short_logits(Stream& stream, const LogitsProblem& problem, const DeviceLimits& device) {
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  const int n = problem.input.n;
  const int64_t idle = min<int64_t>(n, tuning.threads_per_row(problem.input.rows, device));
  const int lanes =
      power_of_two_within(max<int64_t>(idle, ceil_div(n, tuning.short_lane_entries)), 1, 32);
  with_kernel_types(problem, [&](auto bits, auto words) {
    stream.launch(filter_or_draw_short<decltype(bits), words>,
                  lane_group_launch<Entry>(problem.input.rows, lanes, n | 1), problem, lanes);
  });
}

}  // namespace jax_topk
