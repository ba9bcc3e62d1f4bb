// The largest value over the ranks and the first rank that holds it, in one read.
#include "ops/ranks/ranks.h"

#include "arch/floats.cuh"
#include "arch/shared_memory.cuh"
#include "arch/vector.cuh"

namespace jax_topk {
namespace {

constexpr int kThreads = 256;
// A thread's loads in flight. Only one that takes an entry at a time has registers for many.
constexpr int kFewLoads = 4, kManyLoads = 16;
constexpr int kSectorBytes = 32;

template <ElementType kType>
JAX_TOPK_DEVICE uint32_t as_float32(uint32_t bits) {
  if constexpr (kType == ElementType::kInt32) return __float_as_uint(static_cast<int32_t>(bits));
  if constexpr (kType == ElementType::kUint32) return __float_as_uint(bits);
  return __float_as_uint(to_float<BitsOf<kType>>(bits, kType));
}

struct Winner {
  int32_t key;
  uint32_t bits;
  uint32_t rank;
};

// kLength neighbouring entries of one rank: a whole vector, or one entry.
template <typename Bits, int kLength>
JAX_TOPK_DEVICE Vector<Bits> load_unit(const Bits* first) {
  if constexpr (kLength == 1) return {{__ldg(first)}};
  return Vector<Bits>::of(load_streaming(reinterpret_cast<const uint4*>(first)));
}

template <ElementType kType, int kInFlight, int kLength>
JAX_TOPK_DEVICE void scan_ranks(const RanksProblem& problem, int64_t first, uint32_t slice,
                                uint32_t slices, Winner (&best)[kLength]) {
  using Bits = BitsOf<kType>;
  const int64_t outer = problem.outer == 1 ? 0 : first / problem.inner;
  const Bits* x = static_cast<const Bits*>(problem.x) + first;
  x += outer * (problem.ranks - 1) * problem.inner;
  const auto ranks = static_cast<uint32_t>(problem.ranks);
#pragma unroll 1
  for (uint32_t done = slice; done < ranks; done += kInFlight * slices) {
    Vector<Bits> units[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t rank = done + i * slices;
      if (rank < ranks) units[i] = load_unit<Bits, kLength>(x + rank * problem.inner);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t rank = done + i * slices;
      if (rank >= ranks) break;
#pragma unroll
      for (int place = 0; place < kLength; ++place) {
        const Winner entry{argmax_key<kType>(units[i][place]), units[i][place], rank};
        if ((i == 0 && done == slice) || entry.key > best[place].key) best[place] = entry;
      }
    }
  }
}

using SliceStorage = Winner[kThreads];  // For each entry of a unit.

// Leaves the winners of all slices in the first. A slice is `units` neighbouring threads.
template <int kLength>
JAX_TOPK_DEVICE void merge_slices(Winner (&best)[kLength], uint32_t units) {
  auto& winners = shared<SliceStorage[kLength]>();
#pragma unroll 1
  for (uint32_t half = kThreads / 2; half >= units; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) {
#pragma unroll
      for (int place = 0; place < kLength; ++place) winners[place][threadIdx.x] = best[place];
    }
    __syncthreads();
    if (threadIdx.x >= half) continue;
#pragma unroll
    for (int place = 0; place < kLength; ++place) {
      const Winner other = winners[place][threadIdx.x + half], own = best[place];
      if (other.key > own.key || (other.key == own.key && other.rank < own.rank))
        best[place] = other;
    }
  }
}

template <ElementType kType, int kLength>
JAX_TOPK_DEVICE void write_winners(const RanksProblem& problem, int64_t first,
                                   const Winner (&best)[kLength]) {
  using Bits = BitsOf<kType>;
  Pack<Bits, kLength> values;
  Pack<int32_t, kLength> ranks;
  Pack<uint32_t, 2 * kLength> pairs;
#pragma unroll
  for (int place = 0; place < kLength; ++place) {
    values.elements[place] = best[place].bits, ranks.elements[place] = best[place].rank;
    pairs.elements[2 * place] = as_float32<kType>(best[place].bits);
    pairs.elements[2 * place + 1] = __float_as_uint(best[place].rank);
  }
  if (!problem.winners)
    return pairs.store(static_cast<uint32_t*>(problem.values) + 2 * first, true);
  ranks.store(problem.winners + first, true);
  values.store(static_cast<Bits*>(problem.values) + first, true);
}

// A block takes 2^unit_bits units, and its other threads share their ranks out in slices.
template <ElementType kType, int kLength, int kInFlight>
__global__ void __launch_bounds__(kThreads) max_over_ranks(RanksProblem problem, int unit_bits) {
  const uint32_t units = 1u << unit_bits, slice = threadIdx.x >> unit_bits;
  const int64_t first =
      ((int64_t{blockIdx.x} << unit_bits) + (threadIdx.x & (units - 1))) * kLength;
  const bool exists = first < problem.outer * problem.inner;
  Winner best[kLength] = {};
  if (exists) scan_ranks<kType, kInFlight>(problem, first, slice, kThreads >> unit_bits, best);
  merge_slices(best, units);
  if (exists && slice == 0) write_winners<kType>(problem, first, best);
}

template <ElementType kType>
void launch(Stream& stream, const RanksProblem& problem, const DeviceLimits& device) {
  constexpr int kVectorLength = kVectorBytes / bytes_of(kType);
  const RanksTuning tuning = tuning_for(device, kRanksTuning);
  const int64_t columns = problem.outer * problem.inner, multiprocessors = device.multiprocessors;
  const bool is_tiny =
      columns <= multiprocessors || columns * problem.ranks <= tuning.max_entries_one_by_one;
  const int length = problem.inner % kVectorLength == 0 && !is_tiny ? kVectorLength : 1;
  const int64_t units = columns / length;
  // Slices pay where units are too few to fill the chip, or too narrow for a warp to read a run.
  // Blocks narrower than a sector fetch it once each, which pays only while the chip has room.
  const int64_t most = max<int64_t>(kThreads * length * bytes_of(kType) / kSectorBytes,
                                    multiprocessors * kThreads / units);
  const int64_t wanted = max(min(multiprocessors * tuning.threads_per_multiprocessor / units, most),
                             32 * length / problem.inner);
  const int64_t slices = floor_power_of_two(
      clamp<int64_t>(min<int64_t>(wanted, problem.ranks / kFewLoads), 1, kThreads));
  const int unit_bits = __builtin_ctzll(kThreads / slices);
  const LaunchShape shape{dim3(static_cast<unsigned>(ceil_div(units, int64_t{1} << unit_bits))),
                          kThreads, slices > 1 ? length * int{sizeof(SliceStorage)} : 0};
  const auto by_entries = problem.ranks / slices >= 2 * kFewLoads
                              ? max_over_ranks<kType, 1, kManyLoads>
                              : max_over_ranks<kType, 1, kFewLoads>;
  stream.launch(length == 1 ? by_entries : max_over_ranks<kType, kVectorLength, kFewLoads>, shape,
                problem, unit_bits);
}

}  // namespace

void launch_max_over_ranks(Stream& stream, const RanksProblem& problem,
                           const DeviceLimits& device) {
  with_element_type(problem.type, [&](auto type) { launch<type>(stream, problem, device); });
}

}  // namespace jax_topk
