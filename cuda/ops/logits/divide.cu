// filter_logits with only a temperature, which is little more than a division. A block takes a
// tile of whole rows, or a piece of a long one.
#include "collectives/lane_group.cuh"
#include "ops/logits/survivors.cuh"
#include "select/write_kept.cuh"

namespace jax_topk {
namespace {

constexpr int kInFlight = 8;

// What becomes of a row's entries.
struct alignas(8) Verdict {
  float divisor;
  int32_t only;  // The one column that it keeps, or -1.
};

struct DividePlan {
  uint32_t rows, length;     // Of a tile.
  uint32_t pieces;           // Of a row.
  bool has_one_temperature;  // For a whole tile.
  uint32_t row_threads;      // That look for its best entry.
  SharedArray<Verdict> verdicts;
  SharedArray<KeyIndex> bests;  // For each row, and each warp that works on it.
  SharedArray<unsigned char> logits;
};

// Calls `use(bits, i)` for each of the entries, which the block shares.
template <typename Bits, typename Use>
JAX_TOPK_DEVICE void load_each(const Bits* entries, uint32_t count, Use use) {
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    Bits loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * blockDim.x < count) loaded[i] = __ldg(entries + first + i * blockDim.x);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * blockDim.x < count) use(loaded[i], first + i * blockDim.x);
    }
  }
}

// A dropped NaN or -inf would take the division's slow path.
JAX_TOPK_DEVICE float divided_if(bool is_kept, float logit, float divisor) {
  const float divided = __fdiv_rn(is_kept ? logit : 1, divisor);
  return is_kept ? divided : -INFINITY;
}

// False if a quotient is infinite, in which case its row may have to keep only one entry.
template <typename Bits>
JAX_TOPK_DEVICE bool divide_all(const LogitsProblem& problem, const Bits* entries, uint32_t count,
                                float temperature, float* results) {
  bool overflows = false;
  load_each(entries, count, [&](Bits bits, uint32_t i) {
    const float logit = to_float<Bits>(bits, problem.type);
    const float divided = results[i] = divided_if(logit > -INFINITY, logit, temperature);
    overflows |= logit > -INFINITY && !(fabsf(divided) < INFINITY);
  });
  return !__syncthreads_or(overflows);
}

template <typename Bits>
JAX_TOPK_DEVICE void find_bests(const LogitsProblem& problem, const DividePlan& plan,
                                const Bits* logits, uint32_t rows, uint32_t length) {
  const ItemRange drawable = drawable_items<Bits>(problem.input.codec);
  const uint32_t shift = __ffs(plan.row_threads) - 1, member = threadIdx.x & (plan.row_threads - 1);
#pragma unroll 1
  for (uint32_t first = 0; first < rows; first += blockDim.x >> shift) {
    const uint32_t row = first + (threadIdx.x >> shift);
    uint32_t best_key = key_of(drawable.last) + 1, best_column = ~0u;
#pragma unroll 4
    for (uint32_t column = row < rows ? member : length; column < length;
         column += plan.row_threads) {
      const uint32_t key = flip_float<Bits>(logits[row * length + column]);
      if (key < best_key && key >= key_of(drawable.first)) best_key = key, best_column = column;
    }
    const KeyIndex best = LaneGroup(min(plan.row_threads, 32u))
                              .reduce(make_item(best_key, best_column),
                                      [](KeyIndex a, KeyIndex b) { return min(a, b); });
    if (row < rows && member % 32 == 0)
      plan.bests.data()[row * ceil_div(plan.row_threads, 32u) + member / 32] = best;
  }
}

template <typename Bits>
JAX_TOPK_DEVICE void give_verdict(const LogitsProblem& problem, const DividePlan& plan,
                                  const Request& request, uint32_t row) {
  const uint32_t warps = ceil_div(plan.row_threads, 32u);
  KeyIndex best = kWorstItem;
  for (uint32_t warp = 0; warp < warps; ++warp)
    best = min(best, plan.bests.data()[row * warps + warp]);
  uint32_t most = max_survivors(request, 2);
  const float divisor = survivors_from<Bits>(problem, request, best, most).divisor;
  plan.verdicts.data()[row] = {divisor, most == 1 ? static_cast<int32_t>(index_of(best)) : -1};
}

template <typename Bits>
__global__ void __launch_bounds__(kMaxBlockThreads, JAX_TOPK_RESIDENT_FULL_BLOCKS)
    divide_tiles(const __grid_constant__ LogitsProblem problem,
                 const __grid_constant__ DividePlan plan) {
  const TopKProblem& input = problem.input;
  const int64_t first_row = int64_t{blockIdx.x / plan.pieces} * plan.rows;
  const uint32_t begin = blockIdx.x % plan.pieces * plan.length;
  const uint32_t rows = min<int64_t>(plan.rows, input.rows - first_row);
  const uint32_t length = min(plan.length, input.n - begin), count = rows * length;
  const int64_t start = first_row * input.n + begin;
  auto* logits = reinterpret_cast<Bits*>(plan.logits.data());

  const Request request = request_of(problem, first_row + min(threadIdx.x, rows - 1));
  const Bits* source = static_cast<const Bits*>(input.operand) + start;
  float* results = problem.filtered + start;
  const bool is_plain = plan.has_one_temperature && !is_greedy(request);
  if (is_plain && divide_all(problem, source, count, request.temperature, results)) return;

  load_each(source, count, [&](Bits bits, uint32_t i) { logits[i] = bits; });
  __syncthreads();
  find_bests(problem, plan, logits, rows, length);
  __syncthreads();
  for (uint32_t row = threadIdx.x; row < rows; row += blockDim.x) {
    give_verdict<Bits>(problem, plan,
                       row == threadIdx.x ? request : request_of(problem, first_row + row), row);
  }
  __syncthreads();

  if (plan.pieces > 1 && plan.verdicts.data()[0].only >= 0) {
    if (threadIdx.x == 0) *results = NAN;  // A mark: it depends on the rest of the row.
    return;
  }
  const uint32_t row_step = blockDim.x / length, column_step = blockDim.x % length;
  uint32_t row = threadIdx.x / length, column = threadIdx.x % length;
#pragma unroll 2
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
    const Verdict verdict = plan.verdicts.data()[row];
    const float logit = to_float<Bits>(logits[i], problem.type);
    const bool is_kept =
        verdict.only >= 0 ? column == static_cast<uint32_t>(verdict.only) : logit > -INFINITY;
    results[i] = divided_if(is_kept, logit, verdict.divisor);
    row += row_step, column += column_step;
    if (column >= length) ++row, column -= length;
  }
}

// Does a row again if any of its pieces has a mark.
template <typename Bits>
__global__ void __launch_bounds__(kMaxBlockThreads)
    settle_rows(const __grid_constant__ LogitsProblem problem, uint32_t piece_length,
                uint32_t cluster_blocks) {
  const Cluster cluster = Cluster::of_block(cluster_blocks);
  const uint32_t n = problem.input.n;
  const float* results = problem.filtered + int64_t{cluster.row()} * n;
  bool is_marked = false;
#pragma unroll 4
  for (uint32_t i = threadIdx.x * piece_length; i < n; i += blockDim.x * piece_length)
    is_marked |= results[i] != results[i];
  if (!__syncthreads_or(is_marked)) return;

  const Row<Bits> row(problem.input, cluster.row());
  const ItemRange drawable = drawable_items<Bits>(problem.input.codec);
  KeyIndex best = kWorstItem;
  for_each_entry(row, cluster, [&](uint32_t bits, uint32_t position) {
    if (const KeyIndex item = row.item(bits, position); drawable.holds(item))
      best = min(best, item);
  });
  // After its barrier, every block has seen the marks.
  best = cluster_best(cluster, best, shared<WarpResults>());
  cluster.start_leaving();
  const Request request = request_of(problem, row.number);
  uint32_t most = max_survivors(request, 2);
  const float divisor = survivors_from<Bits>(problem, request, best, most).divisor;
  rewrite(row, cluster, problem.filtered, [&](uint32_t bits, uint32_t position) {
    const float logit = to_float<Bits>(bits, problem.type);
    const bool is_kept = logit > -INFINITY && (most > 1 || position == row.position(best));
    return divided_if(is_kept, logit, divisor);
  });
  cluster.finish_leaving();
}

void launch_settling(Stream& stream, const LogitsProblem& problem, uint32_t piece_length,
                     const DeviceLimits& device) {
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  const TopKProblem& input = problem.input;
  const ClusterPlan plan{
      power_of_two_within(input.n / tuning.settled_per_thread, 256, kMaxBlockThreads),
      power_of_two_within(input.n / tuning.settled_per_block, 1,
                          floor_power_of_two(device.cluster_blocks)),
      sizeof(WarpResults)};
  with_element_bits(input.element_bytes, [&](auto bits) {
    stream.launch(settle_rows<decltype(bits)>, plan.launch(input.rows), problem, piece_length,
                  uint32_t(plan.cluster_blocks));
  });
}

}  // namespace

void launch_divide(Stream& stream, const LogitsProblem& problem, const DeviceLimits& device) {
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  const TopKProblem& input = problem.input;
  const bool is_long = input.n > tuning.max_whole_row_to_divide;
  if (input.shared_rows.rows) return launch_logits(stream, problem, device);

  const int tile = power_of_two_within(input.rows * input.n / device.multiprocessors / 2,
                                       tuning.min_divide_tile, tuning.divide_tile);
  DividePlan plan{uint32_t(clamp(tile / input.n, 1, tuning.max_divide_rows)),
                  uint32_t(is_long ? tile : input.n)};
  plan.pieces = ceil_div<uint32_t>(input.n, plan.length);
  plan.has_one_temperature = plan.rows == 1 || !problem.settings[int(Word::kTemperature)].stride;
  const int64_t blocks = ceil_div<int64_t>(input.rows, plan.rows) * plan.pieces;
  const int each = blocks > 2 * device.multiprocessors ? tuning.divided_per_thread
                                                       : tuning.divided_per_idle_thread;
  const int threads = power_of_two_within(plan.rows * plan.length / each, 128, kMaxBlockThreads);
  plan.row_threads = floor_power_of_two(max(threads / plan.rows, 1u));
  LaunchShape shape{static_cast<unsigned>(blocks), threads};
  append(plan.verdicts, plan.rows, shape.shared_bytes);
  append(plan.bests, plan.rows * ceil_div(plan.row_threads, 32u), shape.shared_bytes);
  append(plan.logits, plan.rows * plan.length * input.element_bytes, shape.shared_bytes);
  if (shape.shared_bytes > device.shared_bytes) return launch_logits(stream, problem, device);
  with_element_bits(input.element_bytes, [&](auto bits) {
    stream.launch(divide_tiles<decltype(bits)>, shape, problem, plan);
  });
  if (plan.pieces > 1) launch_settling(stream, problem, plan.length, device);
}

}  // namespace jax_topk
