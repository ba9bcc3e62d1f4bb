#include "ops/top_k/plan.cuh"

#include <algorithm>

#include "select/strata.h"

namespace jax_topk {
namespace {

WorkspaceLayout workspace_layout(const TopKShape& shape, bool marks) {
  WorkspaceLayout layout{};
  layout.items_offset = kRowStateBytes;
  if (marks) {
    // A row starts up to 7 entries into its first vector, and a warp marks 1024 entries at once.
    const int64_t positions = round_up<int64_t>(shape.n + int64_t{7}, 1024);
    layout.segment_bits = kSegmentStepBits;
    while (positions > int64_t{kMaxSegments} << layout.segment_bits) ++layout.segment_bits;
    layout.segments = static_cast<int32_t>(ceil_div(positions, int64_t{1} << layout.segment_bits));
    layout.counts_offset = kRowStateBytes + 4 * kRadixBins;
    layout.bitmap_offset = layout.counts_offset + round_up(4 * layout.segments, 16);
    layout.items_offset = layout.bitmap_offset + positions / 8;
  }
  layout.items = max<int64_t>(0, shape.workspace_bytes - layout.items_offset) / 8;
  const int64_t usable = min<int64_t>(layout.items, INT32_MAX);
  layout.shortlist_capacity = marks ? static_cast<uint32_t>(usable / 8) : 0;
  layout.capacity = static_cast<uint32_t>(usable) - layout.shortlist_capacity;
  return layout;
}

class Planner : TopKShape, TopKTuning {
 public:
  using Plan = std::optional<TopKPlan>;

  Planner(const TopKShape& shape, const DeviceLimits& device)
      : TopKShape(shape), TopKTuning(tuning_for(device, kTopKTuning)), device_(device) {}

  Plan choose(KernelFamily family) const {
    if (family == KernelFamily::kSampled) return sampled();
    if (family == KernelFamily::kAny && suits_tournament()) return TournamentPlan{};
    if (suits_a_lane()) return LanePlan{};
    if (element_bytes == 4 && n >= screened_min_n && k <= screened_max_k) {
      if (auto plan = plan_screened(rows, n, k, device_, *this)) return *plan;
    }
    if (auto plan = whole()) return plan;
    if (family == KernelFamily::kBitonic) return network();
    if (auto plan = network(); plan && suits_network()) return plan;
    if (auto plan = two_stage()) return plan;
    if (auto plan = resident(); plan && k > 1) return plan;
    return sampled();
  }

 private:
  int vector_length() const { return kVectorBytes / element_bytes; }

  bool suits_tournament() const {
    return element_bytes == 4 && n <= kTournamentMaxN && n / tournament_entries_per_winner >= k &&
           k <= min(tournament_max_k, kTournamentMaxK) && idle_lanes_per_row(rows, device_) >= 32;
  }

  bool suits_a_lane() const {
    const int64_t vectors = row_bytes() / kVectorBytes;
    return k <= kLaneMaxK && !ragged && !shared_rows.rows && vectors <= kLaneMaxVectors &&
           row_bytes() == ceil_power_of_two(vectors) * kVectorBytes;
  }

  bool suits_network() const {
    if (n <= network_max_n) return sorted || k <= network_max_k_by_index;
    const bool is_busy = idle_lanes_per_row(rows, device_) < 32, is_narrow = element_bytes == 2;
    const bool is_dense = sorted && n <= int64_t{network_entries_per_winner} * k;
    if (is_dense && n <= (is_busy || is_narrow ? dense_max_n : idle_dense_max_n)) return true;
    const bool goes_far = is_busy && goes_by_vectors() && !ragged && n % vector_length() == 0;
    if (goes_far) return k <= busy_narrow_max_k && n <= busy_narrow_max_n;
    return is_narrow && k <= narrow_max_k && n <= narrow_max_n;
  }

  bool goes_by_vectors() const {
    const bool is_busy = idle_lanes_per_row(rows, device_) < 32;
    return element_bytes == 2 && n >= (is_busy ? vectors_min_n : idle_vectors_min_n) &&
           n / vectors_entries_per_winner >= k;
  }

  Plan whole() const {
    if (element_bytes != 4 || !sorted || n > whole_max_n || n >= whole_entries_per_winner * k)
      return std::nullopt;
    const int lanes = clamp<int64_t>(idle_lanes_per_row(rows, device_), 1, 32);
    if (lanes == 32 && n > idle_whole_max_n) return std::nullopt;
    const int entries = power_of_two_within(ceil_div(n, lanes), 4, 16);
    return WholePlan{entries, power_of_two_within(ceil_div(n, entries), 1, 32)};
  }

  Plan network() const {
    if (n > kBitonicMaxN) return std::nullopt;
    const int idle_lanes = min<int64_t>(idle_lanes_per_row(rows, device_), 32);
    const bool by_vectors = goes_by_vectors();
    const int registers = power_of_two_within(min(k, ceil_div(n, max(idle_lanes, 1))), 4, 16);
    const int64_t to_fill =
        int64_t{device_.multiprocessors} * vectors_lanes_per_multiprocessor / rows;
    const int to_read =
        by_vectors ? min<int64_t>(max(floor_power_of_two(to_fill + 1),
                                      min(ceil_div<int64_t>(n, vectors_lane_entries), int64_t{8})),
                                  ceil_div(n, registers * vector_length()))
                   : max(ceil_div(n, network_lane_entries),
                         min(idle_lanes, ceil_div(n, max(registers, vector_length()))));
    const int list_lanes = ceil_power_of_two(ceil_div(k, registers));
    if (list_lanes > 32) return std::nullopt;
    return NetworkPlan{registers, list_lanes, power_of_two_within(to_read, list_lanes, 32),
                       by_vectors};
  }

  Plan two_stage() const {
    if (k == 1 || k > kTwoStageMaxK || (!sorted && row_bytes() < two_stage_min_bytes_by_index))
      return std::nullopt;
    const int64_t most = rows > two_stage_max_rows_for_more ? two_stage_usual_blocks : 16;
    const int blocks = floor_power_of_two(
        std::min({most, device_.multiprocessors / rows, int64_t{device_.cluster_blocks},
                  row_bytes() / two_stage_min_share_bytes}));
    if (blocks < 2 || row_bytes() / blocks > two_stage_max_share_bytes ||
        row_bytes() / kTwoStageGroups * k > two_stage_max_bytes_again) {
      return std::nullopt;
    }
    return plan_two_stage(k, blocks, two_stage_capacity);
  }

  Plan resident() const {
    const int64_t per_multiprocessor = rows * n / device_.multiprocessors;
    const bool is_small = per_multiprocessor <= small_entries_per_multiprocessor;
    const bool is_short = row_bytes() <= (element_bytes == 2 ? narrow_resident_max_row_bytes
                                                             : resident_max_row_bytes);
    const bool is_one_wave =
        per_multiprocessor <= threads_per_multiprocessor * kResidentLaneEntries;
    const bool is_dense =
        k > n / (is_one_wave ? one_wave_entries_per_winner : resident_entries_per_winner);
    if (sorted || !(is_small || is_short || is_dense)) return std::nullopt;
    const bool is_alone = n <= (is_small ? small_resident_block_max_n : resident_block_max_n);
    const int64_t shares = is_alone ? 1 : ceil_div<int64_t>(n, resident_share);
    int blocks = power_of_two_within(shares, 1, floor_power_of_two(device_.cluster_blocks));
    if (is_small && blocks > 2 && rows * blocks > device_.multiprocessors) blocks /= 2;
    const bool is_wide = element_bytes == 4 && n >= wide_digits_min_n;
    return plan_resident(*this, device_, blocks, is_wide ? wide_digit_bits : digit_bits);
  }

  Plan sampled() const {
    const int64_t to_fill = max<int64_t>(1, device_.multiprocessors / rows);
    const int64_t wanted = to_fill >= many_idle_multiprocessors ? to_fill / 2 : to_fill;
    const int64_t shares = row_bytes() / min_share_bytes;
    const bool pays = shares >= min_cluster_shares && n / cluster_entries_per_winner >= k;
    const int blocks =
        pays ? floor_power_of_two(min<int64_t>(min(wanted, shares), device_.cluster_blocks)) : 1;
    if (row_bytes() / blocks > max_share_bytes && to_fill >= idle_ratio_for_grid * blocks) {
      if (auto plan = grid()) return plan;
    }
    if (k == 1) return BestPlan{{block_threads(blocks), blocks, sizeof(WarpResults)}};
    for (int threads = block_threads(blocks); threads <= kMaxBlockThreads; threads *= 2) {
      if (auto plan = block(threads, blocks)) return plan;
    }
    return grid();
  }

  int block_threads(int blocks) const {
    const int64_t share = row_bytes() / blocks, spare = threads_per_row(rows, device_) / blocks;
    int64_t to_read = min<int64_t>(share / bytes_per_thread, busy_threads);
    if (spare >= min_idle_threads) {  // All blocks can run at once.
      const int64_t usual =
          clamp<int64_t>(share / min_bytes_per_thread, min_idle_threads, idle_threads);
      to_read = min(floor_power_of_two(spare), max(usual, share / large_block_bytes_per_thread));
    }
    const bool is_idle = spare >= idle_threads;
    const bool doubles =
        is_idle || share / (ragged || !sorted ? 2 : 1) / bytes_per_winner_to_double >= k;
    const int to_order = max(k / winners_per_thread * (doubles ? 2 : 1),
                             is_idle ? min(k / idle_winners_per_thread, idle_threads) : 0);
    return power_of_two_within(max<int64_t>(to_read, to_order), 32, kMaxBlockThreads);
  }

  // Entries of the row for each that is sampled.
  float spacing(int threads, int depth) const {
    const SampleSize size(n / vector_length(), n, k, threads, depth);
    return static_cast<float>(n) / max(1u, size.vectors()) / vector_length();
  }

  // How many entries pass the cutoff, `deviations` above the usual.
  float candidates(float spacing, float deviations) const {
    float rank = k / spacing + sample_margin(k / spacing, kDeviations, vector_length());
    rank += rank_tolerance(static_cast<uint32_t>(rank));
    return (1 + kGroupLoad / 2) * spacing * (rank + deviations * (sqrtf(rank) + 1));
  }

  uint32_t sort_bins(int items) const {
    return power_of_two_within(items, kMinSortBins, max_sort_bins);
  }

  Plan block(int threads, int blocks) const {
    const auto cost = [&](int depth) {
      return n / spacing(threads, depth) + candidate_cost * candidates(spacing(threads, depth), 0);
    };
    int depth = 1;
    for (int deeper = 2; deeper <= max_sample_depth; ++deeper) {
      if (cost(deeper) < cost(depth)) depth = deeper;
    }
    const float most = min<float>(candidates(spacing(threads, depth), capacity_deviations), n);
    const uint32_t capacity = round_up(static_cast<uint32_t>(most), 32u);
    for (const int bins : {max<int>(k, min<float>(free_bins_per_thread * threads, most / 2)), k}) {
      const SortLayout sort(sort_bins(bins), capacity, k);
      if (sort.bytes <= device_.shared_bytes)
        return BlockPlan{{threads, blocks, sort.bytes},
                         {depth, tiles_ahead(rows, threads * blocks, device_)},
                         sort};
    }
    return std::nullopt;
  }

  Plan grid() const {
    const int winners = min(k, max_winners_to_finish);
    const SortLayout sort(sort_bins(winners), round_up(winners + spare_finish_items, 32), winners);
    const bool marks = winners < k || sort.bytes > device_.shared_bytes;
    const WorkspaceLayout workspace = workspace_layout(*this, marks);
    if (workspace.items < 2 * int64_t{k} + 32) return std::nullopt;
    const int64_t wave = kResidentFilterBlocks * device_.multiprocessors;
    const int64_t to_fill =
        ceil_div(wave, rows) * (rows * ceil_div(wave, rows) % wave ? uneven_waves : 1);
    const int blocks =
        min(to_fill, ceil_div<int64_t>(row_bytes(), kFilterThreads * kTileDepth * kVectorBytes));
    GridPlan plan{marks ? Finish::kMarks : Finish::kBlock, max_sample_depth, blocks, sort,
                  workspace};
    if (marks && sorted) prefer_slices(plan);
    return plan;
  }

  void prefer_slices(GridPlan& plan) const {
    WorkspaceLayout workspace = workspace_layout(*this, false);
    // Twice the margin of a sample whose vectors' entries are all alike.
    const float vector_spacing = vector_length() * spacing(kMaxBlockThreads, max_sample_depth);
    const float margin = 2 * sample_margin(k / vector_spacing, kGridDeviations, 2) * vector_spacing;
    const int64_t most = min<int64_t>(n, (1 + kGroupLoad) * (k + margin) + n / 512);
    const auto slices = plan_grid_sort(most, k, device_, *this);
    if (!slices || most > max_candidates_to_slice) return;
    workspace.capacity = min(most, workspace.items - slices->splitters);
    plan.finish = Finish::kSlices, plan.workspace = workspace, plan.slices = *slices;
  }

  DeviceLimits device_;
};

TopKProblem slice(TopKProblem part, int64_t first, int64_t max_rows) {
  part.rows = min(max_rows, part.rows - first);
  if (part.shared_rows.rows) {
    part.shared_rows.first = first;
  } else {
    part.operand = static_cast<const char*>(part.operand) + first * part.row_bytes();
  }
  if (part.starts) part.starts += first;
  if (part.lengths) part.lengths += first;
  part.values = static_cast<char*>(part.values) + first * part.k * part.element_bytes;
  part.indices += first * part.k;
  part.workspace += first * part.workspace_bytes;
  return part;
}

}  // namespace

std::optional<TopKPlan> plan_top_k(const TopKShape& shape, const DeviceLimits& device,
                                   KernelFamily family) {
  return Planner(shape, device).choose(family);
}

void launch_top_k(Stream& stream, const TopKProblem& problem, KernelFamily family,
                  const DeviceLimits& device) {
  const auto plan = plan_top_k(problem, device, family);
  if (!plan) return stream.refuse("top_k: no kernel for this shape and workspace");
  // A grid has fewer than 2^31 blocks along x and 2^16 along y.
  const int64_t max_rows = std::holds_alternative<GridPlan>(*plan) ? 65535 : 1 << 30;
  for (int64_t first = 0; first < problem.rows; first += max_rows) {
    TopKProblem part = slice(problem, first, max_rows);
    part.sample_seed = stream.sample_seed();
    std::visit([&](const auto& chosen) { launch(stream, part, chosen); }, *plan);
  }
}

}  // namespace jax_topk
