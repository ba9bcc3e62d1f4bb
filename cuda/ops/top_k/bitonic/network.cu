// Top-k of short rows by sorting networks alone. Its time does not depend on the data.
#include "ops/top_k/bitonic/fold.cuh"
#include "ops/top_k/plan.cuh"

namespace jax_topk {
namespace {

static_assert(kBitonicMaxN < 0xFFFF, "an index must fit half an item, below the empty item's");

// The winners lie in the k vectors whose best entries are the best, so only those are folded.
template <int kRegisters>
JAX_TOPK_DEVICE void fold_best_vectors(const ShortRow<uint16_t>& row, int k, LaneGroup group,
                                       int list_lanes, uint32_t (&best)[kRegisters]) {
  fold_vector_bests(row, group, list_lanes, best);
  merge_across_lanes(best, list_lanes, group.lanes);
  // In the warp's own part of what `write_rows` will use.
  uint16_t* vectors = reinterpret_cast<uint16_t*>(&shared<uint32_t>() + group.row_in_block * k +
                                                  group.row_in_block * k / 32);
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    if (group.member * kRegisters + i < k) vectors[group.member * kRegisters + i] = best[i];
  }
  __syncwarp();
  const auto vector_at = [&](int i) { return i < k ? int{vectors[i]} : row.vectors(); };
  fold_vectors(row, k, vector_at, group, list_lanes, best);
  __syncwarp();
}

// A warp's rows are neighbours in the result, so it turns them round in shared memory and writes
// them as one run. One spare slot in 32 keeps the lanes on different banks.
template <typename Bits, int kRegisters>
JAX_TOPK_DEVICE void write_rows(const TopKProblem& problem, LaneGroup group, int begin,
                                const KeyIndexOf<Bits> (&best)[kRegisters]) {
  using Item = KeyIndexOf<Bits>;
  constexpr int kHalf = 4 * sizeof(Item);
  const auto slot_of = [](uint32_t place) { return place + place / 32; };
  Item* staged = &shared<Item>();
  const int first_place = group.member * kRegisters;
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    if (first_place + i >= problem.k) break;
    staged[slot_of(group.row_in_block * problem.k + first_place + i)] =
        best[i] == ~Item{0} ? best[i] : best[i] + begin;
  }
  __syncwarp();

  const int64_t block_row = group.row - group.row_in_block;
  const int first = __shfl_sync(kAllLanes, group.row_in_block, 0) * problem.k;
  const int end = warp_max(group.row < problem.rows ? group.row_in_block + 1 : 0) * problem.k;
#pragma unroll 1
  for (int place = first + lane_id(); place < end; place += 32) {
    const Item item = staged[slot_of(place)];
    const bool is_empty = item == ~Item{0};
    problem.write<Bits>(block_row * problem.k + place,
                        is_empty ? problem.codec.padding : problem.codec.bits<Bits>(item >> kHalf),
                        is_empty ? -1 : static_cast<int32_t>(static_cast<Bits>(item)));
  }
}

template <typename Bits, int kRegisters, bool kByVectors>
__global__ void __launch_bounds__(kLaneGroupThreads)
    network_top_k(TopKProblem problem, NetworkPlan plan) {
  const LaneGroup group(plan.row_lanes);
  const Window window = group.window(problem);
  KeyIndexOf<Bits> best[kRegisters];
  const ShortRow<Bits> row{problem.entries<Bits>(group.row, window), window.length, problem.codec};
  if constexpr (kByVectors) {
    fold_best_vectors(row, problem.k, group, plan.list_lanes, best);
  } else {
    fold_vectors(
        row, warp_max(row.vectors()), [](int i) { return i; }, group, plan.list_lanes, best);
  }
  merge_across_lanes(best, plan.list_lanes, plan.row_lanes);
  if (!problem.sorted) order_by_index(best, problem.k, plan.list_lanes);
  write_rows<Bits>(problem, group, window.begin, best);
}

template <typename Bits, bool kByVectors>
void launch_network(Stream& stream, const TopKProblem& problem, const NetworkPlan& plan) {
  const auto kernel = plan.list_registers == 4   ? network_top_k<Bits, 4, kByVectors>
                      : plan.list_registers == 8 ? network_top_k<Bits, 8, kByVectors>
                                                 : network_top_k<Bits, 16, kByVectors>;
  const int staged = problem.k + problem.k / 32 + 1;
  stream.launch(kernel, lane_group_launch<KeyIndexOf<Bits>>(problem.rows, plan.row_lanes, staged),
                problem, plan);
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const NetworkPlan& plan) {
  if (problem.element_bytes == 4) return launch_network<uint32_t, false>(stream, problem, plan);
  if (plan.by_vectors) return launch_network<uint16_t, true>(stream, problem, plan);
  launch_network<uint16_t, false>(stream, problem, plan);
}

}  // namespace jax_topk
