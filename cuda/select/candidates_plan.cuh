// The launch plan of a kernel that is built on Candidates.
#pragma once

#include "collectives/cluster.cuh"
#include "common/key_index.h"
#include "common/top_k_problem.h"
#include "select/tuning.h"

namespace jax_topk {

struct CandidatesPlan : ClusterPlan {
  SamplingPlan sampling;
  uint32_t capacity;  // Of one block's list.
  SharedArray<KeyIndex> items;
};

// `Storage` is the kernel's. It asks for `min_blocks` to hold the list that it expects.
template <typename Storage>
CandidatesPlan plan_candidates(const TopKShape& shape, const DeviceLimits& device,
                               const CandidatesTuning& tuning, int min_blocks = 1) {
  const int64_t bytes = shape.row_bytes();
  const int64_t worthwhile =
      max(min<int64_t>(bytes / tuning.min_share_bytes, tuning.usual_cluster_blocks),
          bytes / tuning.large_share_bytes);
  // A block for each multiprocessor at most: a cluster's barriers wait for the slowest.
  const int64_t to_fill = floor_power_of_two(min(worthwhile, device.multiprocessors / shape.rows));
  const int blocks = power_of_two_within(max<int64_t>(to_fill, min_blocks), 1,
                                         floor_power_of_two(device.cluster_blocks));

  const int64_t share = bytes / blocks, spare = tuning.threads_per_row(shape.rows, device) / blocks;
  const int64_t when_busy = min<int64_t>(share / tuning.bytes_per_thread, tuning.idle_threads);
  const int64_t when_idle =
      min(floor_power_of_two(spare), share / shape.element_bytes / tuning.min_entries_per_thread);
  const int most = share > tuning.max_share_bytes ? kMaxBlockThreads : tuning.idle_threads;
  const int threads = blocks < min_blocks
                          ? kMaxBlockThreads
                          : power_of_two_within(max(when_busy, when_idle), 32, most);

  CandidatesPlan plan{{threads, blocks, sizeof(Storage)}};
  const int sampled = threads * kVectorBytes / shape.element_bytes;
  plan.sampling = {clamp(shape.n / tuning.entries_per_sample / sampled, 1, tuning.max_sample_depth),
                   tuning.tiles_ahead(shape.rows, threads * blocks, device)};
  const int room = (device.shared_bytes - sizeof(Storage)) / sizeof(KeyIndex);
  plan.capacity = min(threads * tuning.candidates_per_thread, min(room, shape.n));
  append(plan.items, plan.capacity, plan.shared_bytes);
  return plan;
}

}  // namespace jax_topk
