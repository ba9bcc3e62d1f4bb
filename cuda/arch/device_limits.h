// What a launch plan may know of a GPU, and the choice of a row from a table of tuned numbers.
#pragma once

#include "arch/sizes.h"

namespace jax_topk {

struct DeviceLimits {
  int32_t multiprocessors;
  int32_t shared_bytes;    // The most that one block can ask for.
  int32_t cluster_blocks;  // 1 where there are no clusters.
  int32_t architecture;    // 90 for sm_90.
};

// What both the current device and the code loaded on it can do. Returns an error, or null.
const char* current_device_limits(DeviceLimits& limits);

// A row of an operation's table: what differs from `Tuning`'s defaults, from `architecture` on.
template <typename Tuning>
struct TuningRow {
  int32_t architecture;
  void (*adjust)(Tuning&) = nullptr;
};

// Rows ascend. A GPU before them all takes the first.
template <typename Tuning, int kRows>
Tuning tuning_for(const DeviceLimits& device, const TuningRow<Tuning> (&table)[kRows]) {
  int row = kRows - 1;
  while (row > 0 && table[row].architecture > device.architecture) --row;
  Tuning tuning;
  if (table[row].adjust) table[row].adjust(tuning);
  return tuning;
}

}  // namespace jax_topk
