// The sample from which a band is estimated: runs of vectors, spread over a cluster's lists.
#pragma once

#include "select/candidates_plan.cuh"
#include "select/row.cuh"
#include "select/strata.h"

namespace jax_topk {

// The last item with this key in this vector, which is what `VectorTest` takes.
template <typename Bits>
JAX_TOPK_DEVICE KeyIndex end_of_vector(const Row<Bits>& row, KeyIndex item) {
  return item | ((row.kVectorLength << row.spread) - 1);
}

// Returns this block's part, after a barrier. All parts are equally long.
template <typename Bits>
JAX_TOPK_DEVICE SharedList draw_band_sample(const Row<Bits>& row, Cluster cluster,
                                            const CandidatesPlan& plan) {
  constexpr uint32_t kLength = Vector<Bits>::kLength, kRun = kBandRunVectors, kInFlight = 4;
  const uint32_t runs =
      min(plan.capacity / kLength, row.vectors / kEntriesPerBandSample / cluster.blocks) / kRun;
  const Strata strata(row.vectors / kRun, runs * cluster.blocks, ~row.problem.sample_seed);
  const auto vector = [&](uint32_t i) {
    const uint32_t stratum = i / kRun * cluster.blocks + cluster.block;
    return row.first_vector + kRun * strata.draw(stratum) + i % kRun;
  };
  const uint32_t own = runs * kRun;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < own; first += kInFlight * blockDim.x) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (uint32_t j = 0; j < kInFlight; ++j) {
      loaded[j] = load_streaming(row.address_of(vector(min(first + j * blockDim.x, own - 1))));
    }
#pragma unroll
    for (uint32_t j = 0; j < kInFlight; ++j) {
      const uint32_t i = first + j * blockDim.x;
      if (i >= own) break;
#pragma unroll
      for (uint32_t place = 0; place < kLength; ++place) {
        plan.items.data()[place * own + i] =
            row.item(Vector<Bits>::of(loaded[j])[place], vector(i) * kLength + place);
      }
    }
  }
  __syncthreads();
  return {plan.items.data(), own * kLength};
}

}  // namespace jax_topk
