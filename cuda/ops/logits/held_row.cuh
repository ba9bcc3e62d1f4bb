// A row of logits that is short enough to stay in registers, and its survivors.
#pragma once

#include "collectives/lane_group.cuh"
#include "ops/logits/survivors.cuh"

namespace jax_topk {

// The threads that hold a row: some lanes of a warp, or a whole block. Every thread of a block must
// call the reductions.
class Holders {
 public:
  using Storage = WarpResults[2];  // They take turns, so that a reduction needs one barrier.

  const uint32_t count, member;

  JAX_TOPK_DEVICE explicit Holders(uint32_t threads)
      : count(threads), member(threadIdx.x & (threads - 1)) {}

  // It may lie past the last one.
  JAX_TOPK_DEVICE int64_t row() const {
    return (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> (__ffs(count) - 1);
  }
  JAX_TOPK_DEVICE int64_t row_within(int64_t rows) const { return min(row(), rows - 1); }

  JAX_TOPK_DEVICE uint64_t sum(uint64_t own) {
    return reduce(
        own, 0, [](uint64_t a, uint64_t b) { return a + b; },
        [](uint64_t value) { return warp_wide_sum(value); });
  }
  JAX_TOPK_DEVICE KeyIndex best(KeyIndex own) {
    return reduce(
        own, kWorstItem, [](KeyIndex a, KeyIndex b) { return min(a, b); },
        [](KeyIndex item) { return warp_best(item); });
  }

 private:
  template <typename Combine, typename OfWarp>
  JAX_TOPK_DEVICE uint64_t reduce(uint64_t value, uint64_t none, Combine combine, OfWarp of_warp) {
    if (count < 32) return LaneGroup(count).reduce(value, combine);
    value = of_warp(value);
    if (count == 32) return value;
    WarpResults& results = shared<Storage>()[turn_ ^= 1];
    share_with_cluster({0, 1}, value, results);
    return of_warp(lane_id() < warp_count() ? results[lane_id()] : none);
  }

  uint32_t turn_ = 0;
};

// Threads take turns an entry at a time. Sets of a thread's entries are bit masks. Keys are those
// of float32, with -inf for a NaN, and an item's index is its token.
template <int kEntries>
class HeldRow {
 public:
  Holders holders;
  const int64_t number;  // The last row stands in for those past it.

  JAX_TOPK_DEVICE HeldRow(const LogitsProblem& problem, uint32_t threads)
      : holders(threads), number(holders.row_within(problem.input.rows)), problem_(problem) {
    used_ = (problem.input.n + threads - 1) >> (__ffs(threads) - 1);
    problem.input.element_bytes == 4 ? load<uint32_t>() : load<uint16_t>();
  }

  JAX_TOPK_DEVICE bool exists() const { return holders.row() == number; }
  JAX_TOPK_DEVICE uint32_t token(uint32_t entry) const {
    return entry * holders.count + holders.member;
  }
  JAX_TOPK_DEVICE uint32_t entries_before(uint32_t token) const {
    const uint32_t count =
        (token + holders.count - 1 - holders.member) >> (__ffs(holders.count) - 1);
    return count < 32 ? (1u << count) - 1 : ~0u;
  }
  JAX_TOPK_DEVICE uint32_t entry_of(uint32_t token) const {
    return entries_before(token + 1) & ~entries_before(token);
  }
  // From memory, since registers have no index.
  JAX_TOPK_DEVICE float logit_at(uint32_t token) const {
    return problem_.input.element_bytes == 4 ? logit<uint32_t>(__ldg(entries<uint32_t>() + token))
                                             : logit<uint16_t>(__ldg(entries<uint16_t>() + token));
  }

  // Calls `visit(entry, key)`. It may go a little past the row's end, where all are -inf.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (uint32_t entry = 0; entry < kEntries; ++entry) {
      if (entry % kStep == 0 && entry >= used_) break;
      visit(entry, keys_[entry]);
    }
  }

  JAX_TOPK_DEVICE uint32_t up_to(uint32_t limit) const {
    uint32_t set = 0;
#pragma unroll
    for (uint32_t end = kEntries; end; end -= kStep) {
      if (end - kStep >= used_) continue;
#pragma unroll
      for (uint32_t i = 1; i <= kStep; ++i) set = shift_in_at_most(set, keys_[end - i], limit);
    }
    return set;
  }

  JAX_TOPK_DEVICE KeyIndex best_of(uint32_t set) {
    uint32_t best_key = ~0u, best_entry = 0;
    for_each([&](uint32_t entry, uint32_t key) {
      if (set >> entry & 1 && key < best_key) best_key = key, best_entry = entry;
    });
    return holders.best(make_item(best_key, token(best_entry)));
  }

  // The best few of `set`, and no more than it takes for `weigh(those)` to reach `target` in all.
  // `at_least(key)` is a lower bound for the weight of that key and all better ones.
  template <typename Weigh, typename AtLeast>
  JAX_TOPK_DEVICE uint32_t shortest_prefix(uint32_t set, uint32_t best_key, uint64_t target,
                                           bool is_wanted, Weigh weigh, AtLeast at_least) {
    if constexpr (kEntries <= kMaxEntriesToPair) {
      if (holders.count == 1) return is_wanted ? short_of(target, set, weigh) : set;
    }
    uint32_t too_few = 0, enough = set;
    bool is_open = is_wanted;
    const auto is_enough = [&](uint32_t tried, uint32_t worst_key) {
      const uint64_t weight = holders.sum(weigh(tried));
      if (weight < target) return too_few = tried, false;
      if (is_open) enough = tried, is_open = weight >= target + at_least(worst_key);
      return true;
    };

    // A binary search for the last one's key. A narrower type leaves a key's low bits alike.
    const uint32_t alike = problem_.input.element_bytes == 4 ? 0 : (1 << 13) - 1;
    uint32_t low = best_key | alike, high = max(low, worst_key_of(set) | alike);
#pragma unroll 1
    for (uint32_t step = 0; __any_sync(kAllLanes, is_open && low < high); ++step) {
      uint32_t middle = low + (high - low) / 2;
      // Most keys are of numbers near zero, so the first steps halve the values instead.
      if (step < 6) middle = key_of_float(0.5f * float_of_key(low) + 0.5f * float_of_key(high));
      middle = max(low, min(middle | alike, high - alike - 1));
      if (is_enough(set & up_to(middle), middle)) {
        high = middle;
      } else {
        low = min(middle + alike + 1, high);
      }
    }

    // And one for its token, among that key's ties.
    const uint32_t better = too_few, tied_or_better = enough;
#pragma unroll 1
    for (uint32_t token = 0, bit = 1u << (31 - __clz(problem_.input.n));
         bit && __any_sync(kAllLanes, is_open); bit /= 2) {
      if (!is_enough(better | (tied_or_better & entries_before(token | bit)), high)) token |= bit;
    }
    return enough;
  }

 private:
  static constexpr uint32_t kStep = 4;  // Entries that are in use, or are skipped, together.
  static constexpr int kMaxEntriesToPair = 8;

  // For a row that one thread holds: the entries of `set` that less than `target` is ahead of.
  template <typename Weigh>
  JAX_TOPK_DEVICE uint32_t short_of(uint64_t target, uint32_t set, Weigh weigh) const {
    uint32_t kept = 0;
    for_each([&](uint32_t entry, uint32_t key) {
      uint32_t ahead = 0;
      for_each([&](uint32_t other, uint32_t other_key) {
        ahead |= uint32_t{other < entry ? other_key <= key : other_key < key} << other;
      });
      kept |= uint32_t{static_cast<uint64_t>(weigh(set & ahead)) < target} << entry;
    });
    return kept & set;
  }

  JAX_TOPK_DEVICE uint32_t worst_key_of(uint32_t set) {
    uint32_t worst = 0;
    for_each(
        [&](uint32_t entry, uint32_t key) { worst = set >> entry & 1 ? max(worst, key) : worst; });
    return ~key_of(holders.best(make_item(~worst, 0)));
  }

  template <typename Bits>
  JAX_TOPK_DEVICE const Bits* entries() const {
    return problem_.input.entries<Bits>(number, {});
  }
  template <typename Bits>
  JAX_TOPK_DEVICE float logit(uint32_t bits) const {
    return fmaxf(to_float<Bits>(bits, problem_.type), -INFINITY);
  }

  template <typename Bits>
  JAX_TOPK_DEVICE void load() {
    const Bits* next = entries<Bits>() + holders.member;
    const uint32_t present = entries_before(problem_.input.n);
    for_each([&](uint32_t entry, uint32_t) {
      keys_[entry] = present >> entry & 1 ? __ldg(next) : static_cast<Bits>(~0u);  // A NaN.
      next += holders.count;
    });
    for_each(
        [&](uint32_t entry, uint32_t bits) { keys_[entry] = key_of_float(logit<Bits>(bits)); });
  }

  const LogitsProblem& problem_;
  uint32_t keys_[kEntries]{}, used_;
};

struct HeldSurvivors {
  KeyIndex best;
  ByMass<uint32_t> by_mass;
  bool is_alone;     // The best entry is kept, if it is not -inf, and no other is.
  uint32_t entries;  // This thread's.
};

template <int kEntries>
JAX_TOPK_DEVICE uint32_t cut_to_nucleus(HeldRow<kEntries>& row, const HeldSurvivors& kept,
                                        float top_p, bool is_wanted) {
  Mass masses[kEntries];
  row.for_each(
      [&](uint32_t entry, uint32_t key) { masses[entry] = kept.by_mass.mass(float_of_key(key)); });
  const auto weigh = [&](uint32_t set) {
    Mass sum = 0;
    row.for_each([&](uint32_t entry, uint32_t) {
      if (set >> entry & 1) sum += masses[entry];
    });
    return sum;
  };
  const Mass total = row.holders.sum(weigh(kept.entries));
  return row.shortest_prefix(
      kept.entries, key_of(kept.best), is_wanted ? nucleus(top_p, total) : 0, is_wanted, weigh,
      [&](uint32_t key) { return less_rounding(kept.by_mass.mass(float_of_key(key))); });
}

// Unless `kIsRanked`, no row may have top-k or top-p, whose masses take most of the registers.
template <bool kIsRanked, int kEntries>
JAX_TOPK_DEVICE HeldSurvivors find_survivors(const LogitsProblem& problem, const Request& request,
                                             HeldRow<kEntries>& row) {
  const KeyIndex best = row.best_of(~0u);
  const float best_logit = float_of_key(key_of(best));
  HeldSurvivors kept{best,
                     {problem, best_logit, request.temperature},
                     keeps_only_best(request, best_logit),
                     row.up_to(key_of_float(-FLT_MAX))};
  const uint32_t most = max_survivors(request, problem.input.n);
  const bool has_top_k = !kept.is_alone && most < uint32_t(problem.input.n);
  if (kIsRanked && __any_sync(kAllLanes, has_top_k)) {
    kept.entries = row.shortest_prefix(
        kept.entries, key_of(best), most, has_top_k, [](uint32_t set) { return __popc(set); },
        [](uint32_t) { return 1; });
  }
  const bool has_top_p = !kept.is_alone && request.top_p < 1;
  if (kIsRanked && __any_sync(kAllLanes, has_top_p))
    kept.entries = cut_to_nucleus(row, kept, request.top_p, has_top_p);
  if (kept.is_alone) {
    kept.entries &= row.entry_of(index_of(best));
  } else if (request.min_p > 0) {
    const float least = least_logit(log_of_min_p(request), best_logit, request.temperature);
    kept.entries &= row.up_to(key_of_float(least == 0 ? -0.f : fmaxf(least, -INFINITY)));
  }
  return kept;
}

}  // namespace jax_topk
