// The first launch of reduce_grouped's gradients: all that needs no row's sum. Its three jobs are
// independent, and each has blocks of its own.
#include "arch/floats.cuh"
#include "arch/vector.cuh"
#include "collectives/block.cuh"
#include "collectives/lane_group.cuh"
#include "ops/reduce/deal.cuh"

namespace jax_topk {
namespace {

// What a lane loads at once: two runs where rows are whole runs, and otherwise four entries.
constexpr uint32_t kRun = 4, kRunsInFlight = 2, kEntriesInFlight = 4;
constexpr uint32_t kClearedPerThread = 4;

struct SlotsPlan {
  Deal deal;
  uint32_t dot_lanes;   // By the columns alone, since they decide the order of a sum.
  uint32_t dot_blocks;  // For each entry of the stack.
  int64_t cleared_bytes;
};

struct DealStorage {
  ScanStorage sum;
  uint32_t counts[kMaxBlockThreads], firsts[kMaxBlockThreads];
  DealtSlot slots[kMaxBlockThreads];
};

JAX_TOPK_DEVICE float weight_of(const ReduceProblem& problem, uint32_t entry, uint32_t slot) {
  const StackedOperand& weights = problem.weights;
  if (!weights.first) return 1;
  if (weights.type == ElementType::kFloat32) return __ldg(weights.entry<float>(entry) + slot);
  return to_float<uint16_t>(__ldg(weights.entry<uint16_t>(entry) + slot), weights.type);
}

// An owner's slots come in any order, which its sums do not depend on.
JAX_TOPK_DEVICE void deal_tile(const ReduceProblem& problem, const Deal& deal, uint32_t entry,
                               uint32_t tile) {
  auto& [sum, counts, firsts, slots] = shared<DealStorage>();
  const uint32_t slot = tile * blockDim.x + threadIdx.x, read = min(slot, problem.slots() - 1);
  const DealtSlot own{__ldg(problem.indices.entry<uint32_t>(entry) + read),
                      read / problem.choices * problem.columns, weight_of(problem, entry, read)};
  counts[threadIdx.x] = 0;
  __syncthreads();
  const bool is_filled = slot == read && own.row < problem.rows;
  const uint32_t owner = deal.owner_of(own.row);
  const uint32_t place = is_filled ? atomicAdd(counts + owner, 1u) : 0;
  __syncthreads();
  const PrefixSum before = block_prefix_sum(counts[threadIdx.x], sum);
  firsts[threadIdx.x] = before.before;
  if (threadIdx.x < deal.owners()) {
    deal.hands(problem, entry)[tile * deal.owners() + threadIdx.x] = {
        uint16_t(before.before), uint16_t(counts[threadIdx.x])};
  }
  __syncthreads();
  if (is_filled) slots[firsts[owner] + place] = own;
  __syncthreads();
  if (threadIdx.x < before.total) deal.slots(problem, entry)[slot] = slots[threadIdx.x];
}

// This lane's share, of the first `end` columns.
template <uint32_t kLength, uint32_t kInFlight, typename XBits, typename DyBits>
JAX_TOPK_DEVICE float dot_of(const ReduceProblem& problem, const LaneGroup& group, const XBits* x,
                             const DyBits* dy, uint32_t end) {
  float dot = 0;
#pragma unroll 1
  for (uint32_t run = group.member; run < end / kLength;) {
    Pack<XBits, kLength> xs[kInFlight] = {};
    Pack<DyBits, kLength> dys[kInFlight] = {};
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i, run += group.lanes) {
      if (run >= end / kLength) continue;
      xs[i] = reinterpret_cast<const Pack<XBits, kLength>*>(x)[run];
      dys[i] = reinterpret_cast<const Pack<DyBits, kLength>*>(dy)[run];
    }
#pragma unroll
    for (uint32_t i = 0; i < kInFlight * kLength; ++i) {
      dot = fmaf(to_float<XBits>(xs[i / kLength].elements[i % kLength], problem.x.type),
                 to_float<DyBits>(dys[i / kLength].elements[i % kLength], problem.dy.type), dot);
    }
  }
  return dot;
}

template <typename XBits, typename DyBits>
JAX_TOPK_DEVICE void write_dots(const ReduceProblem& problem, uint32_t lanes, uint32_t entry,
                                uint32_t block) {
  const LaneGroup group(lanes);
  const uint32_t slot = block * (blockDim.x >> (__ffs(lanes) - 1)) + group.row_in_block;
  const uint32_t row =
      slot < problem.slots() ? __ldg(problem.indices.entry<uint32_t>(entry) + slot) : ~0u;
  const uint32_t end = row < problem.rows ? problem.columns : 0;
  const XBits* x = problem.x.entry<XBits>(entry) + uint64_t{row} * end;
  const DyBits* dy = problem.dy.entry<DyBits>(entry) + uint64_t{slot / problem.choices} * end;
  const float share = problem.columns % kRun
                          ? dot_of<1, kEntriesInFlight>(problem, group, x, dy, end)
                          : dot_of<kRun, kRunsInFlight>(problem, group, x, dy, end);
  const float dot = group.reduce(share, [](float a, float b) { return a + b; });
  if (group.member == 0 && slot < problem.slots()) {
    store_float(problem.dweights, int64_t{entry} * problem.slots() + slot, dot,
                problem.weights.type);
  }
}

JAX_TOPK_DEVICE void clear_part(void* dx, int64_t bytes, uint32_t block) {
  const int64_t vectors = bytes / kVectorBytes;
#pragma unroll
  for (uint32_t i = 0; i < kClearedPerThread; ++i) {
    const int64_t vector = (int64_t{block} * kClearedPerThread + i) * blockDim.x + threadIdx.x;
    if (vector < vectors) static_cast<uint4*>(dx)[vector] = uint4{};
  }
  if (const int64_t byte = vectors * kVectorBytes + threadIdx.x; block == 0 && byte < bytes)
    static_cast<unsigned char*>(dx)[byte] = 0;
}

template <typename XBits, typename DyBits>
__global__ void __launch_bounds__(kMaxBlockThreads, JAX_TOPK_RESIDENT_FULL_BLOCKS)
    deal_slots(const __grid_constant__ ReduceProblem problem,
               const __grid_constant__ SlotsPlan plan) {
  const uint32_t tiles = plan.deal.tiles, each = tiles + plan.dot_blocks;
  const uint32_t entry = blockIdx.x / each, block = blockIdx.x % each;
  if (entry >= problem.stack) {
    clear_part(problem.dx, plan.cleared_bytes, blockIdx.x - problem.stack * each);
  } else if (block < tiles) {
    deal_tile(problem, plan.deal, entry, block);
  } else {
    write_dots<XBits, DyBits>(problem, plan.dot_lanes, entry, block - tiles);
  }
}

}  // namespace

void launch_slot_work(Stream& stream, const ReduceProblem& problem, const Deal& deal) {
  SlotsPlan plan{deal};
  const uint32_t at_once = problem.columns % kRun ? kEntriesInFlight : kRunsInFlight * kRun;
  plan.dot_lanes = power_of_two_within(ceil_div(problem.columns, at_once), 1, 32);
  if (problem.dweights) plan.dot_blocks = ceil_div(problem.slots(), deal.threads / plan.dot_lanes);
  if (problem.dx) {
    plan.cleared_bytes =
        int64_t{problem.stack} * problem.rows * problem.columns * bytes_of(problem.x.type);
  }
  const int64_t blocks =
      int64_t{problem.stack} * (deal.tiles + plan.dot_blocks) +
      ceil_div<int64_t>(plan.cleared_bytes, deal.threads * kClearedPerThread * kVectorBytes);
  const LaunchShape shape{static_cast<unsigned>(blocks), int(deal.threads), sizeof(DealStorage)};
  with_element_bits(bytes_of(problem.x.type), [&](auto x) {
    with_element_bits(bytes_of(problem.dy.type), [&](auto dy) {
      stream.launch(deal_slots<decltype(x), decltype(dy)>, shape, problem, plan);
    });
  });
}

}  // namespace jax_topk
