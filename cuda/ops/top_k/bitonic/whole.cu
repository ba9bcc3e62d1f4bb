// Sorts whole short rows of 32-bit entries, for a k that is a good part of n.
//
// A network of 64-bit items costs three times as much as one of 32 bits. So the index first takes
// the place of a key's lowest bits, and a warp sorts again only if those bits mattered.
#include "collectives/lane_keys.cuh"
#include "ops/top_k/plan.cuh"

namespace jax_topk {
namespace {

using Bits = uint32_t;

// The row's own range of keys is stretched over the word, so close values lose few bits, or none.
template <int kRegisters>
JAX_TOPK_DEVICE void truncate(const LaneKeys<Bits, kRegisters>& lane, LaneGroup group,
                              uint32_t (&items)[kRegisters]) {
  uint32_t least = ~0u, after_most = 0;  // The worst key, which also fills a row, wraps round.
#pragma unroll
  for (const uint32_t key : lane.keys)
    least = min(least, key), after_most = max(after_most, key + 1);
  least = group.reduce(least, [](uint32_t a, uint32_t b) { return min(a, b); });
  after_most = group.reduce(after_most, [](uint32_t a, uint32_t b) { return max(a, b); });
  const uint32_t span = after_most - least, stretch = 1u << __clz(span | 1);
  const uint32_t kept_bits = -(kRegisters * group.lanes);
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    const uint32_t key = min(lane.keys[i] - least, span) * stretch;
    items[i] = (key & kept_bits) | lane.row_index(i, group.member, group.lanes);
  }
}

template <int kRegisters>
JAX_TOPK_DEVICE bool ascends(const uint32_t (&keys)[kRegisters], LaneGroup group) {
  const uint32_t previous = __shfl_up_sync(kAllLanes, keys[kRegisters - 1], 1);
  bool ascends = group.member == 0 || previous <= keys[0];
#pragma unroll
  for (int i = 1; i < kRegisters; ++i) ascends &= keys[i - 1] <= keys[i];
  return ascends;
}

template <int kRegisters>
JAX_TOPK_DEVICE void sort_exactly(uint32_t (&keys)[kRegisters], uint32_t (&indices)[kRegisters],
                                  LaneGroup group) {
  KeyIndex items[kRegisters];
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) items[i] = make_item(keys[i], indices[i]);
  sort_list(items, group.lanes);
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) keys[i] = key_of(items[i]), indices[i] = index_of(items[i]);
}

// A lane holds neighbouring places. They pass through shared memory, so that neighbouring lanes
// write them. Places from `winners` on get `padding`.
template <int kRegisters>
JAX_TOPK_DEVICE void write_list(const uint32_t (&list)[kRegisters], LaneGroup group, uint32_t* out,
                                int k, int winners, uint32_t padding) {
  constexpr int kVectors = kRegisters / 4;
  const auto staged = [](int vector) { return &shared<uint4>() + (vector ^ (vector >> 3 & 3)); };
  __syncwarp();
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    *staged(threadIdx.x * kVectors + v) = {list[4 * v], list[4 * v + 1], list[4 * v + 2],
                                           list[4 * v + 3]};
  }
  __syncwarp();
  const int first = (threadIdx.x - group.member) * kVectors;
  if (winners == k && k % 4 == 0 && is_vector_aligned(out)) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int vector = v * group.lanes + group.member;
      if (4 * vector < k) reinterpret_cast<uint4*>(out)[vector] = *staged(first + vector);
    }
    return;
  }
#pragma unroll 2
  for (int place = group.member; place < k; place += group.lanes) {
    const auto* words = reinterpret_cast<const uint32_t*>(staged(first + place / 4));
    out[place] = place < winners ? words[place % 4] : padding;
  }
}

template <int kRegisters>
__global__ void __launch_bounds__(kLaneGroupThreads)
    whole_top_k(TopKProblem problem, WholePlan plan) {
  const LaneGroup group(plan.row_lanes);
  const Window window = group.window(problem);
  LaneKeys<Bits, kRegisters> lane;
  lane.load(problem.entries<Bits>(group.row, window), window.length, problem.codec, group.member,
            group.lanes);
  uint32_t* row_keys = &shared<uint32_t>() + (threadIdx.x - group.member) * kRegisters;
#pragma unroll
  for (int i = 0; i < kRegisters; i += 4) {
    *reinterpret_cast<uint4*>(row_keys + lane.row_index(i, group.member, group.lanes)) = {
        lane.keys[i], lane.keys[i + 1], lane.keys[i + 2], lane.keys[i + 3]};
  }

  uint32_t keys[kRegisters], indices[kRegisters];
  truncate(lane, group, indices);
  sort_list(indices, group.lanes);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    keys[i] = row_keys[indices[i] &= kRegisters * group.lanes - 1];
  }
  if (__any_sync(kAllLanes, !ascends(keys, group))) sort_exactly(keys, indices, group);

#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    keys[i] = problem.codec.bits<Bits>(keys[i]), indices[i] += window.begin;
  }
  const int k = group.row < problem.rows ? problem.k : 0, winners = min(k, window.length);
  write_list(keys, group, static_cast<uint32_t*>(problem.values) + group.row * k, k, winners,
             problem.codec.padding);
  write_list(indices, group, reinterpret_cast<uint32_t*>(problem.indices) + group.row * k, k,
             winners, ~0u);
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const WholePlan& plan) {
  const auto kernel = plan.lane_entries == 4   ? whole_top_k<4>
                      : plan.lane_entries == 8 ? whole_top_k<8>
                                               : whole_top_k<16>;
  const int staged = plan.lane_entries * plan.row_lanes;
  stream.launch(kernel, lane_group_launch<uint32_t>(problem.rows, plan.row_lanes, staged), problem,
                plan);
}

}  // namespace jax_topk
