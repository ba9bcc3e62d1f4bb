// cuda/arch/stream.h for the emulator.
#pragma once

#include <vector>
#include "arch/instructions.cuh"

namespace jax_topk {

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

class Stream {
 public:
  // Reads between `watched` and `watched_end` are counted.
  Stream(int shared_limit, const void* watched, const void* watched_end);
  // Lists the launches in place of running them.
  explicit Stream(std::vector<LaunchShape>& launches) : launches_(&launches) {}

  template <typename... Parameters>
  void launch(void (*kernel)(Parameters...), LaunchShape shape, Parameters... arguments) {
    if (launches_) return launches_->push_back(shape);
    run(shape, [&] { kernel(arguments...); });
  }

  uint32_t sample_seed() const { return 0; }
  void refuse(const char* reason);
  const char* error() const;
  int64_t bytes_read() const;

 private:
  void run(LaunchShape shape, const std::function<void()>& kernel);

  int shared_limit_ = 0;
  std::vector<LaunchShape>* launches_ = nullptr;
};

}  // namespace jax_topk
