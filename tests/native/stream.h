// cuda/hardware/stream.h for the emulator.
#pragma once

#include <hardware.cuh>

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

  template <typename... Parameters>
  void launch(void (*kernel)(Parameters...), LaunchShape shape, Parameters... arguments) {
    run(shape, [&] { kernel(arguments...); });
  }

  const char* error() const;
  int64_t bytes_read() const;

 private:
  void run(LaunchShape shape, const std::function<void()>& kernel);

  int shared_limit_;
};

}  // namespace jax_topk
