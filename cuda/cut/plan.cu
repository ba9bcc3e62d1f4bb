#include "cut/cut.h"
#include "sampling.h"
#include "tuning.h"

namespace jax_topk {

CutPlan plan_cut(const TopKShape& shape, const DeviceLimits& device, bool has_nuclei) {
  constexpr int kUsualCapacity = Tuning::kUsualIdleThreads * Tuning::kCutCandidatesPerThread;
  const int64_t row_bytes = int64_t{shape.n} * shape.element_bytes;
  const int64_t spare =
      int64_t{device.multiprocessors} * Tuning::kThreadsPerMultiprocessor / shape.rows;
  const int64_t to_fill =
      lesser(spare / Tuning::kUsualIdleThreads, row_bytes / Tuning::kLeastClusterShareBytes);
  // A list is kept a third empty, since its length comes from a sample.
  const int64_t for_room =
      has_nuclei ? ceil_div<int64_t>(shape.n / kEntriesPerNucleusCandidate, kUsualCapacity * 2 / 3)
                 : 1;
  const int cluster = power_of_two_within(greater(floor_power_of_two(to_fill), for_room), 1,
                                          floor_power_of_two(device.cluster_blocks));

  const int64_t share = row_bytes / cluster;
  const int64_t when_busy =
      lesser<int64_t>(share / Tuning::kBytesPerThread, Tuning::kUsualIdleThreads);
  const int64_t when_idle =
      lesser(floor_power_of_two(spare / cluster), share / Tuning::kCutLeastBytesPerThread);
  const int most_threads = cluster < for_room || share > Tuning::kMostClusterShareBytes / 4
                               ? 1024
                               : Tuning::kUsualIdleThreads;
  const int threads = power_of_two_within(cluster < for_room ? 1024 : greater(when_busy, when_idle),
                                          32, most_threads);

  const int sampled = threads * kVectorBytes / shape.element_bytes;
  const int depth =
      clamped(shape.n / Tuning::kCutEntriesPerSample / sampled, 1, Tuning::kMostSampleDepth);
  const int capacity = lesser(threads * Tuning::kCutCandidatesPerThread,
                              (device.shared_bytes - kCutScratchBytes) / 8);
  return {threads, cluster, depth, static_cast<uint32_t>(lesser(capacity, shape.n))};
}

}  // namespace jax_topk
