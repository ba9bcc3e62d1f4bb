// A few winners of many tiny rows of whole vectors. A lane takes a row, with no loop and no
// shuffle.
#include "ops/top_k/bitonic/fold.cuh"
#include "ops/top_k/plan.cuh"

namespace jax_topk {
namespace {

template <typename Bits, int kVectors>
__global__ void __launch_bounds__(kLaneGroupThreads) lane_top_k(TopKProblem problem) {
  using Item = KeyIndexOf<Bits>;
  constexpr int kLength = Vector<Bits>::kLength, kHalf = 4 * sizeof(Item), kPlaces = kLaneMaxK;
  const int64_t row = int64_t{blockIdx.x} * kLaneGroupThreads + threadIdx.x;
  if (row >= problem.rows) return;
  Vector<Bits> vectors[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v)
    vectors[v] =
        Vector<Bits>::of(__ldg(static_cast<const uint4*>(problem.operand) + row * kVectors + v));
  Item best[kPlaces];
#pragma unroll
  for (int first = 0; first < kVectors * kLength; first += kPlaces) {
    Item list[kPlaces];
#pragma unroll
    for (int i = 0, index = first; i < kPlaces; ++i, ++index) {
      const Vector<Bits>& entries = vectors[index / kLength];
      if constexpr (sizeof(Bits) == 2) {
        const uint32_t keys = problem.codec.key_pair(entries.words[index % kLength / 2]);
        list[i] = __byte_perm(index, keys, index % 2 ? 0x7610 : 0x5410);
      } else {
        list[i] = make_item(problem.codec.key<Bits>(entries[index % kLength]), index);
      }
    }
    fold_list(best, list, 1, first == 0);
  }
  if (!problem.sorted) order_by_index(best, problem.k, 1);
  Pack<Bits, kPlaces> values;
  Pack<int32_t, kPlaces> indices;
#pragma unroll
  for (int i = 0; i < kPlaces; ++i) {
    values.elements[i] = problem.codec.bits<Bits>(best[i] >> kHalf);
    indices.elements[i] = static_cast<Bits>(best[i]);
  }
  values.store(static_cast<Bits*>(problem.values) + row * problem.k, true, problem.k);
  indices.store(problem.indices + row * problem.k, true, problem.k);
}

}  // namespace

void launch(Stream& stream, const TopKProblem& problem, const LanePlan&) {
  // A plan does not see addresses.
  if (reinterpret_cast<uintptr_t>(problem.operand) % kVectorBytes)
    return launch(stream, problem, NetworkPlan{kLaneMaxK, 1, 1});
  with_element_bits(problem.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    const int vectors = problem.row_bytes() / kVectorBytes;
    stream.launch(vectors == 1   ? lane_top_k<Bits, 1>
                  : vectors == 2 ? lane_top_k<Bits, 2>
                  : vectors == 4 ? lane_top_k<Bits, 4>
                                 : lane_top_k<Bits, 8>,
                  lane_group_launch(problem.rows, 1), problem);
  });
}

}  // namespace jax_topk
