// A few winners of a few long rows, where waiting for a sample would take longer than reading. A
// cluster finds the best entry of each of many groups. The k-th best of those is a cutoff, and the
// leader reads again only the groups that meet it.
#include "ops/top_k/plan.cuh"
#include "select/collect.cuh"
#include "select/winners.cuh"

namespace jax_topk {
namespace {

// The leader ranks a list of this many items at most, with a team of adjacent lanes for each.
constexpr uint32_t kTeamLanes = 4, kTeams = kTwoStageThreads / kTeamLanes;
static_assert(2 * kTwoStageMaxK <= kTeams);

JAX_TOPK_DEVICE uint32_t team() { return threadIdx.x / kTeamLanes; }
JAX_TOPK_DEVICE uint32_t teammate() { return threadIdx.x % kTeamLanes; }

struct TwoStageStorage {
  SelectStorage select;
  alignas(kVectorBytes) KeyIndex of_teams[kTeams];
  KeyIndex of_groups[kTwoStageThreads];  // This block's. Each is a key above a vector's number.
  KeyIndex bound;
  uint32_t chosen_count;
  uint16_t chosen[kTwoStageGroups];
};

// Threads take turns a vector at a time, and a group has the vectors of `1 << lane_bits` of them.
template <typename Bits>
struct Groups {
  static constexpr uint32_t kLength = Vector<Bits>::kLength;

  const Row<Bits>& row;
  uint32_t lane_bits;

  JAX_TOPK_DEVICE Groups(const Row<Bits>& row, Cluster cluster) : row(row) {
    lane_bits = __ffs(cluster.blocks * kTwoStageThreads / kTwoStageGroups) - 1;
  }

  JAX_TOPK_DEVICE uint32_t threads() const { return kTwoStageGroups << lane_bits; }
  JAX_TOPK_DEVICE uint32_t per_block() const { return kTwoStageThreads >> lane_bits; }
  JAX_TOPK_DEVICE uint32_t vector(uint32_t group, uint32_t i) const {
    const uint32_t run = (i >> lane_bits) * kTwoStageGroups + group;
    return row.first_vector + (run << lane_bits) + (i & ((1 << lane_bits) - 1));
  }

  // Shows one block the items of the chosen groups, and those that are in no group.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
    const auto& storage = shared<TwoStageStorage>();
    row.for_each_edge([&](uint32_t bits, uint32_t position) { visit(row.item(bits, position)); });
    for (uint32_t slot = team(); slot < storage.chosen_count; slot += kTeams) {
      for (uint32_t i = teammate(), at; row.has_vector(at = vector(storage.chosen[slot], i));
           i += kTeamLanes) {
        const auto entries = Vector<Bits>::of(__ldg(row.address_of(at)));
#pragma unroll
        for (uint32_t place = 0; place < kLength; ++place)
          visit(row.item(entries[place], at * kLength + place));
      }
    }
  }
};

template <typename Bits>
JAX_TOPK_DEVICE uint32_t best_key(KeyCodec codec, const Vector<Bits>& entries) {
  uint32_t least = ~0u;
#pragma unroll
  for (const uint32_t word : entries.words) {
    least = sizeof(Bits) == 4 ? min(least, codec.key<Bits>(word))
                              : __vminu2(least, codec.key_pair(word));
  }
  return sizeof(Bits) == 4 ? least : min(least >> 16, least & 0xFFFF);
}

template <typename Bits>
JAX_TOPK_DEVICE void find_group_bests(const Groups<Bits>& groups, Cluster cluster) {
  constexpr uint32_t kInFlight = 8;
  const Row<Bits>& row = groups.row;
  const uint32_t stride = groups.threads();
  KeyIndex best = kWorstItem;
#pragma unroll 1
  for (uint32_t first = row.first_vector + cluster.block * kTwoStageThreads + threadIdx.x;
       row.has_vector(first); first += kInFlight * stride) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      if (row.has_vector(first + i * stride))
        loaded[i] = load_streaming(row.address_of(first + i * stride));
    }
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      if (!row.has_vector(first + i * stride)) break;
      const uint32_t key = best_key(row.problem.codec, Vector<Bits>::of(loaded[i]));
      best = min(best, make_item(key, first + i * stride));
    }
  }
  best = LaneGroup(1 << groups.lane_bits).reduce(best, [](KeyIndex a, KeyIndex b) {
    return min(a, b);
  });
  if ((threadIdx.x & ((1 << groups.lane_bits) - 1)) == 0)
    shared<TwoStageStorage>().of_groups[threadIdx.x >> groups.lane_bits] = best;
}

// How many of `count` items precede a team's own. They are padded to a multiple of eight.
JAX_TOPK_DEVICE uint32_t rank_among(const KeyIndex* items, uint32_t count, KeyIndex own) {
  uint32_t rank = 0;
#pragma unroll 4
  for (uint32_t first = 0; first < count; first += 2 * kTeamLanes) {
    const uint4 pair = reinterpret_cast<const uint4*>(items + first)[teammate()];
    rank = count_preceding(rank, make_item(pair.y, pair.x), own);
    rank = count_preceding(rank, make_item(pair.w, pair.z), own);
  }
  rank += __shfl_xor_sync(kAllLanes, rank, 1);
  return rank + __shfl_xor_sync(kAllLanes, rank, 2);
}

// Lists the groups that may hold a winner, and returns the cutoff. Only each team's best group is
// ranked, which lets a few more than k through.
template <typename Bits>
JAX_TOPK_DEVICE KeyIndex choose_groups(const Groups<Bits>& groups, Cluster cluster) {
  constexpr uint32_t kEach = kTwoStageGroups / kTwoStageThreads;
  auto& storage = shared<TwoStageStorage>();
  const Row<Bits>& row = groups.row;
  uint32_t numbers[kEach];
  KeyIndex bests[kEach], best = kWorstItem;
#pragma unroll
  for (uint32_t i = 0; i < kEach; ++i) {
    // Neighbouring groups go to different teams, and no period of the row can pick out a few.
    const uint32_t deal = i * kTeamLanes + teammate();
    const uint32_t turn = (row.problem.sample_seed ^ 0x9E3779B9u) * deal >> 25;
    numbers[i] = deal * kTeams + (team() + turn) % kTeams;
    bests[i] = read_from_block(storage.of_groups + (numbers[i] & (groups.per_block() - 1)),
                               (numbers[i] << groups.lane_bits) / kTwoStageThreads);
    best = min(best, bests[i]);
  }
  best = min(best, __shfl_xor_sync(kAllLanes, best, 1));
  best = min(best, __shfl_xor_sync(kAllLanes, best, 2));
  if (teammate() == 0) storage.of_teams[team()] = best;
  cluster.start_leaving();
  __syncthreads();
  const bool is_last = rank_among(storage.of_teams, kTeams, best) == row.winners - 1;
  if (is_last && teammate() == 0 && best != kWorstItem) storage.bound = best;
  __syncthreads();
  const KeyIndex bound = storage.bound;
#pragma unroll
  for (uint32_t i = 0; i < kEach; ++i) {
    if (bests[i] <= bound && bests[i] != kWorstItem)
      storage.chosen[atomicAdd(&storage.chosen_count, 1u)] = numbers[i];
  }
  __syncthreads();
  if (bound == kWorstItem) return bound;
  return make_item(key_of(bound), ((index_of(bound) + 1) * groups.kLength << row.spread) - 1);
}

template <typename Bits>
JAX_TOPK_DEVICE void collect_from_groups(const Groups<Bits>& groups, KeyIndex cutoff,
                                         GrowingList list) {
  constexpr uint32_t kLength = Vector<Bits>::kLength, kInFlight = 32 / kLength;
  const auto& storage = shared<TwoStageStorage>();
  const Row<Bits>& row = groups.row;
  const VectorTest<Bits> test(row, cutoff);
  // A lane's vectors lie in pairs at equal distances, since a run is at most two teams long.
  const auto distance = [&](uint32_t i) {
    return groups.vector(0, i * kTeamLanes) - row.first_vector;
  };
  const uint32_t within_pair = distance(1), between_pairs = distance(2);
#pragma unroll 1
  for (uint32_t slot = team(); slot < storage.chosen_count; slot += kTeams) {
#pragma unroll 1
    for (uint32_t first = groups.vector(storage.chosen[slot], teammate()); row.has_vector(first);
         first += kInFlight / 2 * between_pairs) {
      const auto vector = [&](uint32_t i) {
        return first + i / 2 * between_pairs + i % 2 * within_pair;
      };
      uint4 loaded[kInFlight];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        if (row.has_vector(vector(i))) loaded[i] = __ldg(row.address_of(vector(i)));
      }
      uint32_t passing = 0;
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        if (row.has_vector(vector(i)))
          passing |= test(Vector<Bits>::of(loaded[i]), vector(i)) << (i * kLength);
      }
      KeyIndex* room;
      if (!list.reserve(__popc(passing), room)) continue;
      // Registers cannot be indexed, so the few values needed are read again, from the cache.
      while (passing) {
        const uint32_t entry = pop_lowest_bit(passing);
        const uint32_t position = vector(entry / kLength) * kLength + entry % kLength;
        *room++ = row.item(__ldg(row.origin + position), position);
      }
    }
  }
  append_edges(row, cutoff, list, [&](uint32_t bits, uint32_t at) { return row.item(bits, at); });
}

template <typename Bits>
JAX_TOPK_DEVICE void write_few(const Row<Bits>& row, const KeyIndex* items, uint32_t count) {
  const auto is_in_use = [](uint32_t length) { return warp_id() * 32 / kTeamLanes < length; };
  KeyIndex own = items[team()];
  uint32_t place = is_in_use(count) ? rank_among(items, count, own) : count;
  if (!row.problem.sorted) {
    KeyIndex* winners = shared<TwoStageStorage>().of_teams;
    if (teammate() == 0)
      winners[team() < count ? place : team()] =
          place < row.winners ? swap_halves(own) : kWorstItem;
    __syncthreads();
    if (!is_in_use(row.winners)) return;
    place = rank_among(winners, row.winners, winners[team()]);
    own = swap_halves(winners[team()]);
  }
  if (teammate() == 0 && place < row.winners) row.write(place, own);
}

// As when the row is nearly in order.
template <typename Bits>
JAX_TOPK_COLD void write_many(const TopKProblem& problem, const TwoStagePlan& plan, uint32_t count,
                              KeyIndex cutoff) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, cluster.row());
  SelectStorage& storage = shared<SelectStorage>();
  if (count <= plan.sort.capacity) {
    return write_winners(row, BucketSort(plan.sort, storage), count, cutoff,
                         [](KeyIndex item) { return item; });
  }
  const Groups<Bits> groups(row, cluster);
  clear(&storage.select.histograms);
  select_from(row, groups, range_of_all(groups, row.length(), storage), plan.sort, storage);
}

template <typename Bits>
__global__ void __launch_bounds__(kTwoStageThreads, 2)
    two_stage_top_k(const __grid_constant__ TopKProblem problem,
                    const __grid_constant__ TwoStagePlan plan) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, cluster.row());
  if (row.winners == 0) return row.pad(cluster.block * blockDim.x + threadIdx.x, kTwoStageThreads);
  const Groups<Bits> groups(row, cluster);
  auto& storage = shared<TwoStageStorage>();
  const GrowingList list{plan.sort.items.data(), &storage.select.listed, plan.sort.capacity};
  find_group_bests(groups, cluster);
  if (threadIdx.x < kTeams) list.items[threadIdx.x] = kWorstItem;
  if (threadIdx.x == 0) storage.bound = kWorstItem, storage.chosen_count = *list.count = 0;
  cluster.sync();
  if (!cluster.is_leader()) return cluster.start_leaving(), cluster.finish_leaving();

  const KeyIndex cutoff = choose_groups(groups, cluster);
  collect_from_groups(groups, cutoff, list);
  cluster.finish_leaving();
  __syncthreads();
  if (const uint32_t count = *list.count; count <= kTeams) {
    write_few(row, list.items, count);
  } else {
    write_many<Bits>(problem, plan, count, cutoff);
  }
  row.pad(threadIdx.x, blockDim.x);
}

}  // namespace

TwoStagePlan plan_two_stage(int k, int blocks, int capacity) {
  const SortLayout sort(kTwoStageThreads * 2, capacity, k, sizeof(TwoStageStorage));
  return {{kTwoStageThreads, blocks, sort.bytes}, sort};
}

void launch(Stream& stream, const TopKProblem& problem, const TwoStagePlan& plan) {
  with_element_bits(problem.element_bytes, [&](auto bits) {
    stream.launch(two_stage_top_k<decltype(bits)>, plan.launch(problem.rows), problem, plan);
  });
}

}  // namespace jax_topk
