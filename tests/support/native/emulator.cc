// The scheduler behind arch/instructions.cuh. It runs one cluster of blocks at a time.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include <setjmp.h>
#include <ucontext.h>
#include "arch/stream.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr size_t kStackBytes = 32 << 10;
constexpr int kGuardBytes = 4096;
constexpr unsigned char kPoison = 0xA5;

struct Barrier {
  uint32_t members = 0, arrived = 0, phase = 0;

  // Returns the phase to wait out.
  uint32_t arrive() {
    const uint32_t current = phase;
    if (++arrived == members) arrived = 0, ++phase;
    return current;
  }
};

struct Warp {
  Barrier barrier{32};
  uint64_t values[2][32];
};

struct Block {
  Barrier barrier;
  bool flags[3] = {};
  std::vector<Warp> warps;
  std::vector<uint4> shared;
};

struct Fiber {
  jmp_buf context;
  std::unique_ptr<char[]> stack;
  uint32_t block, thread, cluster_phase;
  const Barrier* awaited;
  uint32_t awaited_phase;
  bool is_done;
};

std::vector<std::unique_ptr<Fiber>> fibers;
std::vector<Block> blocks;
Barrier cluster;
Fiber* current;
jmp_buf scheduler;
const std::function<void()>* kernel_body;
const char* failure;
std::pair<const void*, const void*> watched_range;
int64_t total_read;
std::mt19937 shuffler;

void yield() {
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void wait_out(const Barrier& barrier, uint32_t phase) {
  current->awaited = &barrier;
  current->awaited_phase = phase;
  yield();
  current->awaited = nullptr;
}

// A fiber is made once, since that takes system calls, and then runs one thread after another.
void fiber_main() {
  for (;;) {
    yield();
    (*kernel_body)();
    current->is_done = true;
  }
}

void resume() {
  if (!_setjmp(scheduler)) _longjmp(current->context, 1);
}

void add_fiber() {
  current = fibers.emplace_back(new Fiber).get();
  current->stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = current->stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs a warp until all its lanes wait for other warps, so that warps drift far apart.
bool advance_warp(uint32_t warp, uint32_t first_block, uint32_t& running) {
  bool has_moved = false;
  for (bool moves = true; moves; has_moved |= moves) {
    moves = false;
    const uint32_t scramble = shuffler() % 32;
    for (uint32_t lane = 0; lane < 32; ++lane) {
      current = fibers[32 * warp + (lane ^ scramble)].get();
      if (current->is_done) continue;
      if (current->awaited && current->awaited->phase == current->awaited_phase) continue;
      threadIdx.x = current->thread;
      blockIdx.x = first_block + current->block;
      resume();
      moves = true;
      running -= current->is_done;
    }
  }
  return has_moved;
}

void run_cluster(const jax_topk::LaunchShape& shape, uint32_t first_block) {
  uint32_t running = shape.cluster_blocks * shape.threads;
  while (fibers.size() < running) add_fiber();
  cluster = {running};
  blocks.assign(shape.cluster_blocks,
                {{blockDim.x}, {}, std::vector<Warp>(shape.threads / 32), {}});
  for (Block& block : blocks) {
    block.shared.resize((shape.shared_bytes + kGuardBytes) / 16 + 1);
    std::memset(block.shared.data(), kPoison, 16 * block.shared.size());
  }
  for (uint32_t i = 0; i < running; ++i) {
    Fiber& fiber = *fibers[i];
    fiber.block = i / shape.threads, fiber.thread = i % shape.threads;
    fiber.awaited = nullptr, fiber.is_done = false;
  }
  std::vector<uint32_t> warps(running / 32);
  std::iota(warps.begin(), warps.end(), 0);
  while (running) {
    std::shuffle(warps.begin(), warps.end(), shuffler);
    bool has_moved = false;
    for (const uint32_t warp : warps) has_moved |= advance_warp(warp, first_block, running);
    if (!has_moved) {
      failure = "threads wait at a barrier that others never reach";
      fibers.clear();
      return;
    }
  }
  for (const Block& block : blocks) {
    const auto* guard = reinterpret_cast<const unsigned char*>(block.shared.data());
    if (std::count(guard + shape.shared_bytes, guard + shape.shared_bytes + kGuardBytes, kPoison) !=
        kGuardBytes) {
      failure = "a write past the end of shared memory";
    }
  }
}

}  // namespace

const uint64_t* gather_from_warp(uint64_t value) {
  Warp& warp = blocks[current->block].warps[current->thread / 32];
  uint64_t* values = warp.values[warp.barrier.phase % 2];
  values[current->thread % 32] = value;
  wait_out(warp.barrier, warp.barrier.arrive());
  return values;
}

bool __syncthreads_or(bool flag) {
  Block& block = blocks[current->block];
  const uint32_t phase = block.barrier.phase;
  block.flags[phase % 3] |= flag;
  block.flags[(phase + 1) % 3] = false;
  wait_out(block.barrier, block.barrier.arrive());
  return block.flags[phase % 3];
}

void note_read(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) failure = "a misaligned read";
  if (address >= watched_range.first && address < watched_range.second) total_read += bytes;
}

namespace jax_topk {

unsigned char* shared_memory_of(uint32_t block) {
  return reinterpret_cast<unsigned char*>(blocks[block].shared.data());
}
unsigned char* shared_memory() { return shared_memory_of(current->block); }
void cluster_arrive() { current->cluster_phase = cluster.arrive(); }
void cluster_wait() { wait_out(cluster, current->cluster_phase); }

Stream::Stream(int shared_limit, const void* watched, const void* watched_end)
    : shared_limit_(shared_limit) {
  watched_range = {watched, watched_end};
  failure = nullptr;
  total_read = 0;
  shuffler.seed(0);
}

void Stream::refuse(const char* reason) { failure = reason; }
const char* Stream::error() const { return failure; }
int64_t Stream::bytes_read() const { return total_read; }

void Stream::run(LaunchShape shape, const std::function<void()>& kernel) {
  if (shape.shared_bytes > shared_limit_ || shape.threads > 1024 || shape.threads % 32 ||
      shape.grid.x == 0 || shape.grid.x % shape.cluster_blocks || shape.grid.y > 65535) {
    failure = "a launch that the device would refuse";
  }
  kernel_body = &kernel;
  gridDim = shape.grid;
  blockDim = shape.threads;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    // Last block first: nothing may rely on their order.
    for (uint32_t end = gridDim.x; end && !failure; end -= shape.cluster_blocks) {
      run_cluster(shape, end - shape.cluster_blocks);
    }
  }
}

}  // namespace jax_topk
