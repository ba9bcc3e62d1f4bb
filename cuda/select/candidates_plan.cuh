#include "ops/logits/logits.h"
#include "ops/top_k/tuning.h"
#include "select/tuning.h"

namespace jax_topk {

namespace {

// A block for each multiprocessor at most: a cluster's barriers wait for the slowest.
int blocks_to_fill(const TopKShape& shape, const DeviceLimits& device) {
  const int64_t worthwhile =
      greater(lesser<int64_t>(shape.row_bytes() / Tuning::kLeastClusterShareBytes,
                              Tuning::kCutUsualClusterBlocks),
              shape.row_bytes() / Tuning::kCutLargeShareBytes);
  return floor_power_of_two(lesser<int64_t>(worthwhile, device.multiprocessors / shape.rows));
}

// A list is kept a third empty, since its length comes from a sample.
int blocks_to_hold_nucleus(const TopKShape& shape) {
  constexpr int kUsualCapacity = Tuning::kUsualIdleThreads * Tuning::kCutCandidatesPerThread;
  return ceil_div(shape.n / kEntriesPerNucleusCandidate, kUsualCapacity * 2 / 3);
}

int choose_threads(const TopKShape& shape, const DeviceLimits& device, int cluster) {
  const int64_t share = shape.row_bytes() / cluster;
  const int64_t spare = threads_per_row(shape, device) / cluster;
  const int64_t when_busy =
      lesser<int64_t>(share / Tuning::kBytesPerThread, Tuning::kUsualIdleThreads);
  const int64_t when_idle =
      lesser(floor_power_of_two(spare), share / Tuning::kCutLeastBytesPerThread);
  const int most = share > Tuning::kMostClusterShareBytes ? 1024 : Tuning::kUsualIdleThreads;
  return power_of_two_within(greater(when_busy, when_idle), 32, most);
}

}  // namespace

CutPlan plan_cut(const TopKShape& shape, const DeviceLimits& device, bool has_nuclei) {
  const int for_room = has_nuclei ? blocks_to_hold_nucleus(shape) : 1;
  const int cluster = power_of_two_within(greater(blocks_to_fill(shape, device), for_room), 1,
                                          floor_power_of_two(device.cluster_blocks));
  const int threads = cluster < for_room ? 1024 : choose_threads(shape, device, cluster);
  const int sampled = threads * shape.vector_length();
  const int depth =
      clamped(shape.n / Tuning::kCutEntriesPerSample / sampled, 1, Tuning::kMostSampleDepth);
  const int capacity = lesser(threads * Tuning::kCutCandidatesPerThread,
                              (device.shared_bytes - kCutScratchBytes) / 8);
  return {threads, cluster, depth, static_cast<uint32_t>(lesser(capacity, shape.n))};
}

}  // namespace jax_topk
