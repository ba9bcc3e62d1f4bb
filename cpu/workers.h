// A parallel loop on someone else's thread pool.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "common/portable.h"
#include "tuning.h"

namespace jax_topk {

struct Workers {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;

  // The caller works too, and waits only for tasks that have begun, so a busy pool cannot
  // stall it. A helper that starts late finds nothing left, and touches only the shared state.
  void for_each(int64_t tasks, const std::function<void(int64_t)>& run) const {
    struct Progress {
      std::atomic<int64_t> next{0};
      int64_t done = 0;
      std::mutex mutex;
      std::condition_variable changed;
    };
    const auto progress = std::make_shared<Progress>();
    const auto work = [progress, tasks, task = &run] {
      int64_t done = 0;
      for (int64_t i; (i = progress->next++) < tasks; ++done) (*task)(i);
      const std::lock_guard lock(progress->mutex);
      progress->done += done;
      progress->changed.notify_one();
    };
    for (int64_t helper = 1; helper < min(threads, tasks); ++helper) schedule(work);
    work();
    std::unique_lock lock(progress->mutex);
    progress->changed.wait(lock, [&] { return progress->done == tasks; });
  }

  // Calls `run(first, end)` for stretches of rows, each of which costs as much as reading
  // `entries`.
  template <typename Run>
  void for_each_row(int64_t rows, int64_t entries, Run run) const {
    const int64_t each = ceil_div(kTaskEntries, entries);
    for_each(ceil_div(rows, each),
             [&](int64_t task) { run(task * each, min(rows, (task + 1) * each)); });
  }
};

}  // namespace jax_topk
