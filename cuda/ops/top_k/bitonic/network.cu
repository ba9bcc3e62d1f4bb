// Top-k of short rows by sorting networks alone. Its time does not depend on the data.
#include <type_traits>

#include "arch/vector.cuh"
#include "collectives/lane_group.cuh"
#include "ops/top_k/plan.cuh"
#include "select/sorting_network.cuh"

namespace jax_topk {
namespace {

// A KeyIndex, but half as wide for 16-bit entries.
template <typename Bits>
using KeyIndexOf = std::conditional_t<sizeof(Bits) == 2, uint32_t, uint64_t>;

static_assert(kBitonicMaxN < 0xFFFF, "an index must fit half an item, below the empty item's");

// What a lane reads in one step: a list's worth of entries, and at least one vector.
template <typename Bits, int kRegisters>
struct Batch {
  using Item = KeyIndexOf<Bits>;
  static constexpr int kLength = Vector<Bits>::kLength;
  static constexpr int kEntries = max(kRegisters, kLength);
  static constexpr int kVectors = kEntries / kLength;

  Vector<Bits> vectors[kVectors];

  JAX_TOPK_DEVICE void load(const Bits* entries, int first, int length, int lanes) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      vectors[v] = load_clipped(entries, first + v * lanes * kLength, length, 0);
    }
  }

  JAX_TOPK_DEVICE void pack(KeyCodec codec, int first, int length, int lanes,
                            Item (&items)[kEntries / kRegisters][kRegisters]) const {
    const auto item = [&](int entry) -> Item& {
      return items[entry / kRegisters][entry % kRegisters];
    };
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint32_t index = first + v * lanes * kLength;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        if constexpr (sizeof(Bits) == 2) {
          const uint32_t pair = vectors[v].words[w];  // KeyCodec::key, on both halves at once.
          const uint32_t keys =
              pair ^ (codec.flip * 0x10001u + (pair >> 15 & 0x10001u) * codec.negative_step);
          const uint32_t indices = (index + 2 * w) * 0x10001u + 0x10000u;
          item(v * kLength + 2 * w) = __byte_perm(indices, keys, 0x5410);
          item(v * kLength + 2 * w + 1) = __byte_perm(indices, keys, 0x7632);
        } else {
          item(v * kLength + w) = Item{codec.key<Bits>(vectors[v].words[w])} << 32 | (index + w);
        }
      }
    }
    if (first + ((kVectors - 1) * lanes + 1) * kLength <= length) return;
#pragma unroll
    for (int entry = 0; entry < kEntries; ++entry) {
      const int index = first + entry / kLength * lanes * kLength + entry % kLength;
      if (index >= length) item(entry) = ~Item{0};
    }
  }
};

// Leaves in `best` the best entries of those that this list's lanes read.
template <typename Bits, int kRegisters>
JAX_TOPK_DEVICE void fold_row(const Bits* entries, int length, KeyCodec codec, LaneGroup group,
                              int list_lanes, KeyIndexOf<Bits> (&best)[kRegisters]) {
  using Step = Batch<Bits, kRegisters>;
  constexpr int kLists = Step::kEntries / kRegisters;
  const int longest = warp_max(length), stride = group.lanes * Step::kEntries;
  int first = group.member * Step::kLength;
  Step batch;
  batch.load(entries, first, length, group.lanes);
#pragma unroll 1
  for (int done = 0; done == 0 || done < longest; done += stride) {
    KeyIndexOf<Bits> lists[kLists][kRegisters];
    batch.pack(codec, first, length, group.lanes, lists);
    first += stride;
    if (done + stride < longest) batch.load(entries, first, length, group.lanes);
#pragma unroll
    for (int list = 0; list < kLists; ++list) {
      sort_list(lists[list], list_lanes);
      if (done == 0 && list == 0) {
#pragma unroll
        for (int i = 0; i < kRegisters; ++i) best[i] = lists[0][i];
      } else {
        merge_best(best, lists[list], list_lanes, 0);
      }
    }
  }
}

template <typename Item>
JAX_TOPK_DEVICE Item swap_halves(Item item) {
  return item << (4 * sizeof(Item)) | item >> (4 * sizeof(Item));
}

template <typename Item, int kRegisters>
JAX_TOPK_DEVICE void order_by_index(Item (&best)[kRegisters], int k, int list_lanes) {
  const int first_place = (lane_id() & (list_lanes - 1)) * kRegisters;
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    best[i] = first_place + i < k ? swap_halves(best[i]) : ~Item{0};
  }
  sort_list(best, list_lanes);
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) best[i] = swap_halves(best[i]);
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

template <typename Bits, int kRegisters>
__global__ void __launch_bounds__(kLaneGroupThreads)
    network_top_k(TopKProblem problem, NetworkPlan plan) {
  const LaneGroup group(plan.row_lanes);
  const Window window = group.window(problem);
  KeyIndexOf<Bits> best[kRegisters];
  fold_row(problem.entries<Bits>(group.row, window), window.length, problem.codec, group,
           plan.list_lanes, best);
  merge_across_lanes(best, plan.list_lanes, plan.row_lanes);
  if (!problem.sorted) order_by_index(best, problem.k, plan.list_lanes);
  write_rows<Bits>(problem, group, window.begin, best);
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const NetworkPlan& plan) {
  with_element_bits(problem.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    const auto kernel = plan.list_registers == 4   ? network_top_k<Bits, 4>
                        : plan.list_registers == 8 ? network_top_k<Bits, 8>
                                                   : network_top_k<Bits, 16>;
    const int staged = problem.k + problem.k / 32 + 1;
    stream.launch(kernel, lane_group_launch<KeyIndexOf<Bits>>(problem.rows, plan.row_lanes, staged),
                  problem, plan);
  });
}

}  // namespace jax_topk
