// A counting sort gives each choice its row. Then each token is read once, and written to all of
// its rows: gathering row by row would read it again for each.
#include "collectives/block.cuh"
#include "ops/dispatch/dispatch.h"

namespace jax_topk {
namespace {

constexpr int kThreads = 256;
constexpr int kChoicesInFlight = 8;

// The order of one batch's choices, as an earlier launch has left it.
class StoredOrder {
 public:
  JAX_TOPK_DEVICE StoredOrder(const DispatchProblem& problem, int64_t batch)
      : places_(problem.places + batch * problem.tokens * problem.choices),
        starts_(problem.starts + batch * (problem.experts + int64_t{1})) {}

  JAX_TOPK_DEVICE uint32_t place_of(uint32_t choice) const { return __ldg(places_ + choice); }
  JAX_TOPK_DEVICE uint32_t start_of(uint32_t expert) const { return starts_[expert]; }

 private:
  const uint32_t *places_, *starts_;
};

struct alignas(kVectorBytes) OrderStorage {
  uint32_t experts[kThreads], places[kThreads], ascending[kThreads];
};

// The same of a choice for each thread at most. Every block counts for itself, which takes less
// than a launch.
class CountedOrder {
 public:
  JAX_TOPK_DEVICE CountedOrder(const DispatchProblem& problem, int64_t batch)
      : count_(problem.tokens * problem.choices) {
    auto& [experts, places, ascending] = shared<OrderStorage>();
    const uint32_t own = threadIdx.x;
    const uint32_t expert = experts[own] =
        own < count_ ? min(__ldg(problem.chosen + batch * count_ + own), problem.experts) : ~0u;
    __syncthreads();
    if (own < count_) {
      uint32_t place = 0;
#pragma unroll 1
      for (uint32_t first = 0; first < count_; first += kComparedAtOnce) {
#pragma unroll
        for (uint32_t i = 0; i < kComparedAtOnce; ++i)
          place += experts[first + i] < expert + (first + i < own);
      }
      places[own] = place, ascending[place] = expert;
    }
    __syncthreads();
  }

  JAX_TOPK_DEVICE uint32_t place_of(uint32_t choice) const {
    return shared<OrderStorage>().places[choice];
  }
  JAX_TOPK_DEVICE uint32_t start_of(uint32_t expert) const {
    uint32_t start = 0;
#pragma unroll 1
    for (uint32_t step = 1u << (31 - __clz(count_ | 1)); step; step /= 2) {
      if (start + step <= count_ && shared<OrderStorage>().ascending[start + step - 1] < expert)
        start += step;
    }
    return start;
  }

 private:
  static constexpr uint32_t kComparedAtOnce = 16;

  uint32_t count_;
};

// One of the batches, and this thread's place among those that work on it.
template <typename Order>
struct Batch {
  const DispatchProblem& problem;
  int64_t number, thread, threads;
  const Order order{problem, number};

  template <typename T>
  JAX_TOPK_DEVICE T* own(T* all, int64_t size) const {
    return all + number * size;
  }

  JAX_TOPK_DEVICE int64_t count() const { return int64_t{problem.tokens} * problem.choices; }

  // -1 for a choice that is dropped.
  JAX_TOPK_DEVICE int32_t row_of(uint32_t choice) const {
    if (__ldg(own(problem.chosen, count()) + choice) >= problem.experts) return -1;
    const uint32_t place = order.place_of(choice);
    return place < problem.capacity ? static_cast<int32_t>(place) : -1;
  }

  JAX_TOPK_DEVICE uint32_t first_row_of(uint32_t expert) const {
    return min(order.start_of(expert), problem.capacity);
  }

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(int64_t first, int64_t end, Visit visit) const {
#pragma unroll 1
    for (int64_t i = first + thread; i < end; i += threads) visit(i);
  }

  template <typename Unit>
  JAX_TOPK_DEVICE void copy_rows() const {
    const int64_t width = problem.row_bytes / sizeof(Unit);
    const Unit* x = own(static_cast<const Unit*>(problem.x), problem.tokens * width);
    Unit* rows = own(static_cast<Unit*>(problem.rows), problem.capacity * width);
    for_each(0, problem.tokens * width, [&](int64_t i) {
      const Unit unit = __ldg(x + i);
      const int64_t token = i / width;
      Unit* column = rows + (i - token * width);
#pragma unroll 1
      for (uint32_t first = 0; first < problem.choices; first += kChoicesInFlight) {
        int32_t to[kChoicesInFlight];
#pragma unroll
        for (uint32_t j = 0; j < kChoicesInFlight; ++j) {
          to[j] = first + j < problem.choices ? row_of(token * problem.choices + first + j) : -1;
        }
#pragma unroll
        for (const int32_t row : to) {
          if (row >= 0) __stcs(column + row * width, unit);
        }
      }
    });
    for_each(first_row_of(problem.experts) * width, problem.capacity * width,
             [&](int64_t i) { rows[i] = Unit{}; });
  }

  JAX_TOPK_DEVICE void write_maps() const {
    int32_t* row_experts = own(problem.row_experts, problem.capacity);
    int32_t* row_sources = own(problem.row_sources, problem.capacity);
    for_each(0, count(), [&](uint32_t choice) {
      const int32_t row = own(problem.slots, count())[choice] = row_of(choice);
      if (row < 0) return;
      row_experts[row] = own(problem.chosen, count())[choice];
      row_sources[row] = choice;
    });
    for_each(first_row_of(problem.experts), problem.capacity,
             [&](uint32_t row) { row_experts[row] = row_sources[row] = -1; });
    for_each(0, problem.experts, [&](uint32_t expert) {
      own(problem.group_sizes, problem.experts)[expert] =
          first_row_of(expert + 1) - first_row_of(expert);
    });
  }
};

template <typename Unit, typename Order>
__global__ void __launch_bounds__(kThreads)
    dispatch_rows(const __grid_constant__ DispatchProblem problem, uint32_t blocks) {
  const Batch<Order> batch{problem, blockIdx.x / blocks,
                           int64_t{blockIdx.x % blocks} * kThreads + threadIdx.x,
                           int64_t{blocks} * kThreads};
  batch.template copy_rows<Unit>();
  batch.write_maps();
}

template <typename Unit>
bool launch_if_aligned(Stream& stream, const DispatchProblem& problem, const DeviceLimits& device) {
  const uintptr_t ends =
      reinterpret_cast<uintptr_t>(problem.x) | reinterpret_cast<uintptr_t>(problem.rows);
  if ((ends | problem.row_bytes) % sizeof(Unit)) return false;
  // A thread for each unit of x, and enough to fill the chip if there is more than that to clear.
  const int64_t width = max<int64_t>(1, problem.row_bytes / sizeof(Unit));
  const DispatchTuning tuning = tuning_for(device, kDispatchTuning);
  const int64_t to_clear =
      min<int64_t>(max<int64_t>(problem.capacity * width / kChoicesInFlight, problem.experts),
                   tuning.clearing_threads_per_multiprocessor * device.multiprocessors);
  const int64_t threads = max(problem.tokens * width, to_clear);
  const int64_t blocks =
      clamp<int64_t>(ceil_div<int64_t>(threads, kThreads), 1, INT32_MAX / problem.batches);
  const int64_t count = problem.tokens * problem.choices;
  const bool counts =
      count <= kThreads && problem.batches * blocks * count <=
                               int64_t{tuning.counted_per_multiprocessor} * device.multiprocessors;
  if (!counts) launch_place_choices(stream, problem, device);
  stream.launch(counts ? dispatch_rows<Unit, CountedOrder> : dispatch_rows<Unit, StoredOrder>,
                {dim3(static_cast<unsigned>(problem.batches * blocks)), kThreads,
                 counts * int{sizeof(OrderStorage)}},
                problem, static_cast<uint32_t>(blocks));
  return true;
}

}  // namespace

void launch_dispatch(Stream& stream, const DispatchProblem& problem, const DeviceLimits& device) {
  launch_if_aligned<uint4>(stream, problem, device) ||
      launch_if_aligned<uint32_t>(stream, problem, device) ||
      launch_if_aligned<uint16_t>(stream, problem, device) ||
      launch_if_aligned<uint8_t>(stream, problem, device);
}

}  // namespace jax_topk
