// filter_logits with neither top-k nor top-p, which is little more than a division. A block takes a
// tile of whole rows, or a piece of a long one.
#include <utility>

#include "collectives/lane_group.cuh"
#include "ops/logits/survivors.cuh"
#include "select/write_kept.cuh"

namespace jax_topk {
namespace {

// Stands first in a piece whose results depend on the rest of the row.
constexpr float kMark = NAN;

// What becomes of a row's entries.
struct Verdict {
  float divisor, least;
  bool keeps_one;
  uint32_t first_best;  // Its place in the tile, if so.
};

enum class Bests { kNone, kOne, kMany };  // That min-p needs, in a tile.

struct DividePlan {
  uint32_t rows, length;    // Of a tile.
  uint32_t pieces;          // Of a row.
  uint32_t rows_per_entry;  // In units of 2^-31, rounded up; 0 for a single row.
  bool has_one_request;     // For a whole tile.
  uint32_t row_threads;     // That look for its best entry.
  SharedArray<uint32_t> best_keys;
  SharedArray<float> leasts;  // The lowest logit of each row that meets min-p.
  SharedArray<Verdict> verdicts;
};

template <typename Bits>
class LogitsTile {
 public:
  int64_t first_row;
  uint32_t rows, length;
  float* results;

  JAX_TOPK_DEVICE LogitsTile(const LogitsProblem& problem, const DividePlan& plan)
      : plan_(plan), type_(problem.type) {
    const uint32_t down = plan.pieces == 1 ? blockIdx.x : blockIdx.x / plan.pieces;
    const uint32_t begin = (blockIdx.x - down * plan.pieces) * plan.length;
    first_row = int64_t{down} * plan.rows;
    rows = min<int64_t>(plan.rows, problem.input.rows - first_row);
    length = min(plan.length, problem.input.n - begin);
    const int64_t start = first_row * problem.input.n + begin;
    entries_ = static_cast<const Bits*>(problem.input.operand) + start;
    results = problem.filtered + start;
  }

  JAX_TOPK_DEVICE uint32_t bits(uint32_t i) const { return __ldg(entries_ + i); }
  JAX_TOPK_DEVICE float logit(uint32_t i) const { return to_float<Bits>(bits(i), type_); }
  JAX_TOPK_DEVICE uint32_t row_of(uint32_t i) const {
    return uint64_t{2 * i} * plan_.rows_per_entry >> 32;
  }
  JAX_TOPK_DEVICE float best(uint32_t row) const {
    return float_of_key(plan_.best_keys.data()[row]);
  }

  JAX_TOPK_DEVICE void find_bests() const {
    for (uint32_t row = threadIdx.x; row < rows; row += blockDim.x)
      plan_.best_keys.data()[row] = ~0u;
    __syncthreads();
    const uint32_t threads = plan_.row_threads, shift = __ffs(threads) - 1;
    const uint32_t member = threadIdx.x & (threads - 1);
    const bool has_runs = length % kRun == 0 && Pack<Bits, kRun>::is_aligned(entries_);
#pragma unroll 1
    for (uint32_t first = 0; first < rows; first += blockDim.x >> shift) {
      const uint32_t row = first + (threadIdx.x >> shift), end = row < rows ? length : 0;
      float best =
          has_runs ? best_of_share<kRun>(row, member, end) : best_of_share<1>(row, member, end);
      best =
          LaneGroup(min(threads, 32u)).reduce(best, [](float a, float b) { return fmaxf(a, b); });
      if (end && member % 32 == 0) atomicMin(plan_.best_keys.data() + row, key_of_float(best));
    }
    __syncthreads();
  }

  // Writes `make(logit, i)` for each entry, in runs where the addresses allow. `prepare` returns
  // `make`, and may wait for memory: the first loads are on their way by then.
  template <typename Prepare>
  JAX_TOPK_DEVICE void map(Prepare prepare) const {
    constexpr uint32_t kRunsInFlight = 2;
    using Read = Pack<Bits, kRun>;
    using Written = Pack<float, kRun>;
    const uint32_t count = rows * length;
    const uint32_t skew = -reinterpret_cast<uintptr_t>(results) / sizeof(float) % kRun;
    const uint32_t head = Read::is_aligned(entries_ + skew) ? min(skew, count) : count;
    const uint32_t runs = (count - head) / kRun, odd = count - runs * kRun;
    const auto odd_place = [&](uint32_t i) { return i < head ? i : i + runs * kRun; };
    const float first_odd = threadIdx.x < odd ? logit(odd_place(threadIdx.x)) : 0;
    Read loaded[kRunsInFlight]{};
    const auto load = [&](uint32_t at) {
#pragma unroll
      for (uint32_t i = 0; i < kRunsInFlight; ++i, at += blockDim.x)
        if (at < runs) loaded[i] = reinterpret_cast<const Read*>(entries_ + head)[at];
    };
    load(threadIdx.x);
    const auto make = prepare();
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < runs; load(first += kRunsInFlight * blockDim.x)) {
#pragma unroll
      for (uint32_t i = 0, at = first; i < kRunsInFlight; ++i, at += blockDim.x) {
        if (at >= runs) break;
        Written run;
#pragma unroll
        for (uint32_t place = 0; place < kRun; ++place) {
          run.elements[place] =
              make(to_float<Bits>(loaded[i].elements[place], type_), head + at * kRun + place);
        }
        reinterpret_cast<Written*>(results + head)[at] = run;
      }
    }
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < odd; i += blockDim.x)
      results[odd_place(i)] =
          make(i == threadIdx.x ? first_odd : logit(odd_place(i)), odd_place(i));
  }

 private:
  static constexpr uint32_t kRun = 4;

  template <uint32_t kLength>
  JAX_TOPK_DEVICE float best_of_share(uint32_t row, uint32_t member, uint32_t end) const {
    constexpr uint32_t kInFlight = kLength == 1 ? 8 : 4;
    const auto* runs = reinterpret_cast<const Pack<Bits, kLength>*>(entries_ + row * length);
    const uint32_t count = end / kLength, threads = plan_.row_threads;
    float best = -INFINITY;
#pragma unroll 1
    for (uint32_t first = member; first < count; first += kInFlight * threads) {
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        const auto run = runs[min(first + i * threads, count - 1)];
#pragma unroll
        for (const Bits bits : run.elements) best = fmaxf(best, to_float<Bits>(bits, type_));
      }
    }
    return best;
  }

  const DividePlan& plan_;
  ElementType type_;
  const Bits* entries_;
};

// A product with the reciprocal, corrected by its remainder, rounds as a division does, unless that
// remainder is subnormal.
class QuickDivision {
 public:
  QuickDivision() = default;
  JAX_TOPK_DEVICE explicit QuickDivision(const Request& request) : divisor_(request.temperature) {
    reciprocal_ = __fdiv_rn(1, divisor_);
    fails_ = !(divisor_ > 0x1p-60f && divisor_ < 0x1p60f) || request.min_p > 1;
  }

  JAX_TOPK_DEVICE float operator()(float logit, float least) {
    const float rough = logit * reciprocal_;
    const float divided = fmaf(-fmaf(rough, divisor_, -logit), reciprocal_, rough);
    fails_ |= (logit > -INFINITY) & !(fabsf(divided) < INFINITY);
    return logit < least ? -INFINITY : fmaxf(divided, -INFINITY);
  }

  // Whether it cannot be trusted: a quotient has overflowed, or the request is extreme.
  JAX_TOPK_DEVICE bool fails() const { return fails_; }

 private:
  float divisor_, reciprocal_;
  bool fails_;
};

// False if the tile has to be done again.
template <Bests kBests, typename Bits>
JAX_TOPK_DEVICE bool divide_quickly(const LogitsProblem& problem, const DividePlan& plan) {
  const LogitsTile<Bits> tile(problem, plan);
  const Request request = request_of(problem, tile.first_row);
  constexpr bool kHasMinP = kBests != Bests::kNone;
  float best = kHasMinP ? __uint_as_float(problem.word(Word::kBest, tile.first_row)) : 0;
  const float divisor = request.temperature;
  QuickDivision divide;
  tile.map([&] {
    if (kHasMinP && plan.pieces == 1) tile.find_bests(), best = tile.best(0);
    divide = QuickDivision(request);
    const float log_min_p = log_of_min_p(request);
    float* leasts = plan.leasts.data();
    if constexpr (kBests == Bests::kMany) {
      for (uint32_t row = threadIdx.x; row < tile.rows; row += blockDim.x)
        leasts[row] = least_logit(log_min_p, tile.best(row), divisor);
      __syncthreads();
    }
    const float least = kHasMinP ? least_logit(log_min_p, best, divisor) : -INFINITY;
    return [&, leasts, least](float logit, uint32_t i) {
      return divide(logit, kBests == Bests::kMany ? leasts[tile.row_of(i)] : least);
    };
  });
  return !__syncthreads_or(divide.fails() || best != best);
}

template <typename Bits>
JAX_TOPK_COLD void divide_with_care(const LogitsProblem& problem, const DividePlan& plan) {
  const LogitsTile<Bits> tile(problem, plan);
  Verdict* verdicts = plan.verdicts.data();
  tile.find_bests();
  bool any_keeps_one = false;
  for (uint32_t row = threadIdx.x; row < tile.rows; row += blockDim.x) {
    const Request request = request_of(problem, tile.first_row + row);
    const float best = tile.best(row), divisor = divisor_for(request, best);
    verdicts[row] = {divisor, least_logit(log_of_min_p(request), best, divisor),
                     keeps_only_best(request, best), ~0u};
    any_keeps_one |= verdicts[row].keeps_one || (plan.pieces > 1 && request.min_p > 0);
  }
  const uint32_t count = tile.rows * tile.length;
  if (__syncthreads_or(any_keeps_one)) {
    if (plan.pieces > 1) {
      if (threadIdx.x == 0) *tile.results = kMark;
      return;
    }
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      const uint32_t row = tile.row_of(i);
      if (key_of_float(tile.logit(i)) == key_of_float(tile.best(row)))
        atomicMin(&verdicts[row].first_best, i);
    }
    __syncthreads();
  }
  const auto make = [&](float logit, uint32_t i) {
    const Verdict& verdict = verdicts[tile.row_of(i)];
    const bool is_kept = verdict.keeps_one ? i == verdict.first_best : !(logit < verdict.least);
    return divided_if(is_kept && logit > -INFINITY, logit, verdict.divisor);
  };
  tile.map([&] { return make; });
}

template <typename Bits, Bests kBests>
__global__ void __launch_bounds__(kMaxBlockThreads, JAX_TOPK_RESIDENT_FULL_BLOCKS)
    divide_tiles(const __grid_constant__ LogitsProblem problem,
                 const __grid_constant__ DividePlan plan) {
  if (!plan.has_one_request || !divide_quickly<kBests, Bits>(problem, plan))
    divide_with_care<Bits>(problem, plan);
}

// For min-p on an idle chip: a block holds its row in registers while it finds the best entry.
template <typename Bits, uint32_t kEntries>
__global__ void __launch_bounds__(kMaxBlockThreads)
    divide_held_row(const __grid_constant__ LogitsProblem problem,
                    const __grid_constant__ DividePlan plan) {
  const LogitsTile<Bits> tile(problem, plan);
  uint32_t loaded[kEntries];  // A conversion among the loads would make each wait for the last.
#pragma unroll
  for (uint32_t i = 0, at = threadIdx.x; i < kEntries; ++i, at += blockDim.x)
    loaded[i] = at < tile.length ? tile.bits(at) : problem.input.codec.padding;
  const Request request = request_of(problem, tile.first_row);
  QuickDivision divide(request);
  const float log_min_p = log_of_min_p(request);
  float logits[kEntries], best = -INFINITY;
#pragma unroll
  for (uint32_t i = 0; i < kEntries; ++i)
    best = fmaxf(best, logits[i] = to_float<Bits>(loaded[i], problem.type));
  MinMax keys[1] = {{key_of_float(best)}};
  block_min_max(keys, shared<MinMaxStorage>());
  const float least = least_logit(log_min_p, float_of_key(keys[0].min), request.temperature);
#pragma unroll
  for (uint32_t i = 0, at = threadIdx.x; i < kEntries; ++i, at += blockDim.x) {
    const float divided = divide(logits[i], least);
    if (at < tile.length) tile.results[at] = divided;
  }
  if (__syncthreads_or(divide.fails())) divide_with_care<Bits>(problem, plan);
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
  const Survivors<Bits> kept = survivors_from<Bits>(problem, request, best, most);
  rewrite(row, cluster.block, cluster.blocks, problem.filtered,
          [&](uint32_t bits, uint32_t position) {
            const float logit = to_float<Bits>(bits, problem.type);
            const bool is_kept = most > 1 ? !(logit < kept.least) : position == row.position(best);
            return divided_if(is_kept && logit > -INFINITY, logit, kept.divisor);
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

void launch_held_rows(Stream& stream, const LogitsProblem& problem, const DeviceLimits& device) {
  constexpr int kFew = 4, kMany = kMaxWholeRowToDivide / kMaxBlockThreads;
  const TopKProblem& input = problem.input;
  const int64_t spare = tuning_for(device, kLogitsTuning).idle_lanes_per_row(input.rows, device);
  const int threads =
      power_of_two_within(clamp<int64_t>(spare, ceil_div(input.n, kMany), ceil_div(input.n, kFew)),
                          32, kMaxBlockThreads);
  DividePlan plan{1, uint32_t(input.n), 1};
  plan.row_threads = threads;
  LaunchShape shape{static_cast<unsigned>(input.rows), threads, sizeof(MinMaxStorage)};
  append(plan.best_keys, 1, shape.shared_bytes);
  append(plan.verdicts, 1, shape.shared_bytes);
  with_element_bits(input.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    stream.launch(
        input.n <= kFew * threads ? divide_held_row<Bits, kFew> : divide_held_row<Bits, kMany>,
        shape, problem, plan);
  });
}

}  // namespace

void launch_divide(Stream& stream, LogitsProblem problem, const DeviceLimits& device) {
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  const TopKProblem& input = problem.input;
  const bool has_min_p = std::exchange(problem.words, kFilterWords) > kFilterWords;
  if (input.shared_rows.rows) return launch_logits(stream, problem, device);

  const bool is_idle = input.rows * input.n <=
                       int64_t{tuning.held_entries_per_multiprocessor} * device.multiprocessors;
  if (has_min_p && is_idle && input.n >= tuning.min_held_row && input.n <= kMaxWholeRowToDivide)
    return launch_held_rows(stream, problem, device);
  const int tile = power_of_two_within(input.rows * input.n / device.multiprocessors / 2,
                                       tuning.min_divide_tile, tuning.divide_tile);
  DividePlan plan{uint32_t(clamp(tile / input.n, 1, tuning.max_divide_rows)),
                  uint32_t(input.n > kMaxWholeRowToDivide ? tile : input.n)};
  plan.pieces = ceil_div<uint32_t>(input.n, plan.length);
  plan.rows_per_entry = plan.rows > 1 ? ceil_div<uint64_t>(1u << 31, plan.length) : 0;
  const auto varies = [&](Word word) { return problem.settings[int(word)].stride != 0; };
  plan.has_one_request =
      plan.rows == 1 || !(varies(Word::kTemperature) || (has_min_p && varies(Word::kMinP)));
  const int64_t blocks = ceil_div<int64_t>(input.rows, plan.rows) * plan.pieces;
  int each = has_min_p ? tuning.divided_per_thread_with_min_p : tuning.divided_per_thread;
  if (has_min_p && plan.pieces == 1 && (plan.rows == 1 || input.element_bytes == 2))
    each = tuning.searched_per_thread;
  if (has_min_p && blocks <= 2 * device.multiprocessors) each = tuning.divided_per_idle_thread;
  const int threads = power_of_two_within(plan.rows * plan.length / each, 128, kMaxBlockThreads);
  plan.row_threads = floor_power_of_two(max(threads / plan.rows, 1u));
  LaunchShape shape{static_cast<unsigned>(blocks), threads};
  append(plan.best_keys, plan.rows, shape.shared_bytes);
  append(plan.leasts, plan.rows, shape.shared_bytes);
  append(plan.verdicts, plan.rows, shape.shared_bytes);
  with_element_bits(input.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    stream.launch(!has_min_p       ? divide_tiles<Bits, Bests::kNone>
                  : plan.rows == 1 ? divide_tiles<Bits, Bests::kOne>
                                   : divide_tiles<Bits, Bests::kMany>,
                  shape, problem, plan);
  });
  if (plan.pieces > 1) launch_settling(stream, problem, plan.length, device);
}

}  // namespace jax_topk
