// The second launch of reduce_grouped's gradients. A block owns a few columns of some rows, and
// sums their terms in its shared memory.
#include "collectives/block.cuh"
#include "ops/reduce/deal.cuh"
#include "ops/reduce/fixed_point.cuh"

namespace jax_topk {
namespace {

static_assert(kMaxSummedSlots <= FixedPoint::kMaxTerms);

// Wider blocks would repeat less work for each slot, but fewer would share a row that many name.
constexpr uint32_t kWidth = 4;
constexpr uint32_t kNoRow = ~0u;
constexpr uint32_t kMaxTilesPerThread = kMaxSummedSlots / kMaxBlockThreads / kMaxBlockThreads;

// Which of 32 of an owner's rows are named, and how many are before them.
struct alignas(8) Marks {
  uint32_t bits, before;
};

// The halves are added one after the other, since shared memory has no 64-bit adder.
struct Sum {
  uint32_t exponent, low, high;
};

struct RowsPlan {
  Deal deal;
  uint32_t width, column_blocks;
  uint32_t capacity;    // The rows that one round sums.
  uint32_t mark_words;  // 0 if that is all of an owner's. Otherwise only the named ones take room.
  uint32_t tiles_per_thread;             // A power of two.
  SharedArray<uint32_t> firsts, shifts;  // For each tile.
  SharedArray<Marks> marks;
  SharedArray<uint32_t> rows;  // Of this round, plus one; 0 for none.
  SharedArray<Sum> sums;       // [width, capacity]
};

struct RowsStorage {
  ScanStorage sums[2];
};

struct Terms {
  uint32_t row = kNoRow;
  float columns[kWidth] = {};
};

// An owner's slots from all the tiles, as one list.
template <typename Bits>
class OwnSlots {
 public:
  const uint32_t entry, first_column, columns;
  uint32_t count;

  JAX_TOPK_DEVICE OwnSlots(const ReduceProblem& problem, const RowsPlan& plan)
      : entry(blockIdx.x / plan.column_blocks >> plan.deal.owner_bits),
        first_column(blockIdx.x % plan.column_blocks * kWidth),
        columns(min(kWidth, problem.columns - first_column)),
        problem_(problem),
        plan_(plan) {
    const Deal& deal = plan.deal;
    const uint32_t owner = blockIdx.x / plan.column_blocks % deal.owners();
    const uint32_t first_tile = threadIdx.x * plan.tiles_per_thread;
    Hand hands[kMaxTilesPerThread] = {};
    uint32_t own = 0;
#pragma unroll
    for (uint32_t i = 0; i < kMaxTilesPerThread; ++i) {
      if (i < plan.tiles_per_thread && first_tile + i < deal.tiles)
        hands[i] = deal.hands(problem, entry)[(first_tile + i) * deal.owners() + owner];
    }
#pragma unroll
    for (const Hand hand : hands) own += hand.count;
    PrefixSum sum = block_prefix_sum(own, shared<RowsStorage>().sums[0]);
#pragma unroll
    for (uint32_t i = 0, tile = first_tile; i < kMaxTilesPerThread; ++i, ++tile) {
      if (i == plan.tiles_per_thread) break;
      plan.firsts.data()[tile] = sum.before;
      plan.shifts.data()[tile] = tile * deal.threads + hands[i].first - sum.before;
      sum.before += hands[i].count;
    }
    count = sum.total;
    __syncthreads();
  }

  JAX_TOPK_DEVICE DealtSlot slot(uint32_t i) const {
    uint32_t tile = 0;
#pragma unroll 1
    for (uint32_t step = 1u << (32 - __clz(plan_.deal.tiles - 1)) >> 1; step; step /= 2)
      tile += plan_.firsts.data()[tile + step] <= i ? step : 0;
    return plan_.deal.slots(problem_, entry)[plan_.shifts.data()[tile] + i];
  }

  JAX_TOPK_DEVICE Terms terms(uint32_t i) const {
    if (i >= count) return {};
    const DealtSlot own = slot(i);
    const Bits* dy = problem_.dy.entry<Bits>(entry) + first_column + own.dy_offset;
    Terms terms{own.row};
#pragma unroll
    for (uint32_t column = 0; column < kWidth; ++column) {
      const uint32_t bits = column < columns ? __ldg(dy + column) : 0;
      terms.columns[column] = own.weight * to_float<Bits>(bits, problem_.dy.type);
    }
    return terms;
  }

 private:
  const ReduceProblem& problem_;
  const RowsPlan& plan_;
};

// Fills the marks, which start clear, and returns how many rows are named.
template <typename Bits>
JAX_TOPK_DEVICE uint32_t mark_rows(const RowsPlan& plan, const OwnSlots<Bits>& slots,
                                   uint32_t row) {
  Marks* marks = plan.marks.data();
#pragma unroll 1
  for (uint32_t i = threadIdx.x + blockDim.x; row != kNoRow; i += blockDim.x) {
    const uint32_t run = plan.deal.run_of(row), next = i < slots.count ? slots.slot(i).row : kNoRow;
    if (next != row) atomicOr(&marks[run / 32].bits, 1u << run % 32);
    row = next;
  }
  __syncthreads();
  const uint32_t each = ceil_div(plan.mark_words, blockDim.x), first = threadIdx.x * each;
  const uint32_t end = min(first + each, plan.mark_words);
  uint32_t named = 0;
#pragma unroll 1
  for (uint32_t word = first; word < end; ++word) named += __popc(marks[word].bits);
  PrefixSum sum = block_prefix_sum(named, shared<RowsStorage>().sums[1]);
#pragma unroll 1
  for (uint32_t word = first; word < end; sum.before += __popc(marks[word++].bits))
    marks[word].before = sum.before;
  __syncthreads();
  return sum.total;
}

JAX_TOPK_DEVICE void clear_round(const RowsPlan& plan) {
  clear(plan.rows.data(), plan.capacity);
  clear(plan.sums.data(), plan.width * plan.capacity);
}

// The rows from the `first` on, as many as there is room for. Most often a thread has one slot at
// most, and the terms that it `held` are all that it needs.
template <typename Bits>
struct Round {
  const RowsPlan& plan;
  const OwnSlots<Bits>& slots;
  const Terms& held;
  uint32_t first;

  JAX_TOPK_DEVICE void find_exponents() const {
    fold_terms<uint32_t>(
        [](uint32_t largest, const Sum&, float term) {
          return max(largest, FixedPoint::exponent_of(term));
        },
        [](uint32_t largest, Sum& sum) { atomicMax(&sum.exponent, largest); },
        [&](uint32_t place, uint32_t row) { atomicExch(plan.rows.data() + place, row + 1); });
  }

  JAX_TOPK_DEVICE void add_terms() const {
    fold_terms<uint64_t>([](uint64_t units, const Sum& sum,
                            float term) { return units + FixedPoint(sum.exponent).units(term); },
                         [](uint64_t units, Sum& sum) {
                           units += atomicAdd(&sum.low, static_cast<uint32_t>(units));
                           atomicAdd(&sum.high, static_cast<uint32_t>(units >> 32));
                         },
                         [](uint32_t, uint32_t) {});
  }

  JAX_TOPK_DEVICE void write(const ReduceProblem& problem, uint32_t places) const {
    const uint32_t column = threadIdx.x % kWidth;
    if (column >= slots.columns) return;
#pragma unroll 1
    for (uint32_t place = threadIdx.x / kWidth; place < places; place += blockDim.x / kWidth) {
      if (plan.rows.data()[place] == 0) continue;
      const int64_t row = int64_t{slots.entry} * problem.rows + plan.rows.data()[place] - 1;
      const Sum sum = sum_at(place, column);
      store_float(problem.dx, row * problem.columns + slots.first_column + column,
                  FixedPoint(sum.exponent).value(uint64_t{sum.high} << 32 | sum.low),
                  problem.x.type);
    }
  }

 private:
  JAX_TOPK_DEVICE Sum& sum_at(uint32_t place, uint32_t column) const {
    return plan.sums.data()[column * plan.capacity + place];
  }

  // Past the capacity, if the row is not this round's.
  JAX_TOPK_DEVICE uint32_t place_of(uint32_t row) const {
    const uint32_t run = plan.deal.run_of(row);
    if (plan.mark_words == 0) return run;
    const Marks marks = plan.marks.data()[run / 32];
    return marks.before + __popc(marks.bits & ((1u << run % 32) - 1)) - first;
  }

  // A thread folds its successive terms of one row before it flushes them, so that the slots of a
  // crowded row do not all wait for one address.
  template <typename Total, typename Fold, typename Flush, typename NoteRow>
  JAX_TOPK_DEVICE void fold_terms(Fold fold, Flush flush, NoteRow note_row) const {
    Total totals[kWidth] = {};
    Terms own = held;
#pragma unroll 1
    for (uint32_t i = threadIdx.x + blockDim.x; own.row != kNoRow; i += blockDim.x) {
      const Terms next = slots.terms(i);
      if (const uint32_t place = place_of(own.row); place < plan.capacity) {
#pragma unroll
        for (uint32_t column = 0; column < kWidth; ++column) {
          if (column >= slots.columns) break;
          Total& total = totals[column];
          total = fold(total, sum_at(place, column), own.columns[column]);
          if (next.row != own.row) flush(total, sum_at(place, column)), total = 0;
        }
        if (next.row != own.row) note_row(place, own.row);
      }
      own = next;
    }
  }
};

template <typename Bits>
__global__ void __launch_bounds__(kMaxBlockThreads)
    sum_rows(const __grid_constant__ ReduceProblem problem, const __grid_constant__ RowsPlan plan) {
  clear(plan.marks.data(), plan.mark_words);
  clear_round(plan);
  const OwnSlots<Bits> slots(problem, plan);
  if (slots.count == 0) return;
  const Terms held = slots.terms(threadIdx.x);
  const uint32_t places = plan.mark_words ? mark_rows(plan, slots, held.row) : plan.capacity;
#pragma unroll 1
  for (Round<Bits> round{plan, slots, held, 0};;) {
    round.find_exponents();
    __syncthreads();
    round.add_terms();
    __syncthreads();
    round.write(problem, min(plan.capacity, places - round.first));
    if ((round.first += plan.capacity) >= places) return;
    __syncthreads();
    clear_round(plan);
    __syncthreads();
  }
}

}  // namespace

void launch_reduce_gradients(Stream& stream, const ReduceProblem& problem,
                             const DeviceLimits& device) {
  const ReduceTuning tuning = tuning_for(device, kReduceTuning);
  const bool is_small = !problem.dx || problem.slots() <= tuning.max_slots_for_small_blocks;
  Deal deal{uint32_t(is_small ? tuning.small_threads : kMaxBlockThreads)};
  if (!problem.dx) return launch_slot_work(stream, problem, deal);
  RowsPlan plan{{}, min(problem.columns, kWidth), ceil_div(problem.columns, kWidth)};
  const int64_t slots = problem.slots(), named = min<int64_t>(problem.rows, slots);
  const int64_t lists = int64_t{problem.stack} * plan.column_blocks;
  const int per_multiprocessor = kMaxBlockThreads / deal.threads;
  plan.tiles_per_thread = power_of_two_within(ceil_div<int64_t>(slots, deal.threads * deal.threads),
                                              1, kMaxTilesPerThread);
  LaunchShape shape{0, 0, sizeof(RowsStorage)};
  for (auto* array : {&plan.firsts, &plan.shifts})
    append(*array, plan.tiles_per_thread * kMaxBlockThreads, shape.shared_bytes);
  const int64_t room = device.shared_bytes / per_multiprocessor - shape.shared_bytes;
  const int64_t row_bytes = sizeof(uint32_t) + plan.width * sizeof(Sum);

  // Enough owners to fill the chip, to sum most often in one round, and to hold their marks.
  const int64_t to_fill = min(slots * tuning.threads_per_slot / deal.threads,
                              device.multiprocessors * per_multiprocessor / lists);
  const int64_t to_fit = max(named * row_bytes * 5 / 4, int64_t{problem.rows}) / room + 1;
  const int owners = power_of_two_within(
      max(floor_power_of_two(min(to_fill, 2 * named - 1)), to_fit), 1, kMaxBlockThreads);
  deal.threads = max<uint32_t>(deal.threads, owners);
  deal.owner_bits = __builtin_ctz(owners), deal.tiles = ceil_div<int64_t>(slots, deal.threads);
  deal.workspace_stride = reduce_workspace_bytes(slots);
  deal.hands_offset = slots * sizeof(DealtSlot);
  plan.deal = deal;

  // Multiples of four fill whole vectors.
  const int64_t runs = round_up<int64_t>(ceil_div<int64_t>(problem.rows, owners), 4);
  const int64_t wanted = round_up<int64_t>(2 * named / owners + deal.threads / 2, 4);
  if (runs > min(wanted, room / row_bytes)) plan.mark_words = 4 * ceil_div<int64_t>(runs, 128);
  const int64_t fitting = (room - plan.mark_words * int64_t{sizeof(Marks)}) / row_bytes / 4 * 4;
  plan.capacity = min(min(runs, wanted), fitting);
  shape.grid = static_cast<unsigned>(lists * owners), shape.threads = deal.threads;
  append(plan.marks, plan.mark_words, shape.shared_bytes);
  append(plan.rows, plan.capacity, shape.shared_bytes);
  append(plan.sums, plan.width * plan.capacity, shape.shared_bytes);

  launch_slot_work(stream, problem, deal);
  with_element_bits(bytes_of(problem.dy.type), [&](auto bits) {
    stream.launch(sum_rows<decltype(bits)>, shape, problem, plan);
  });
}

}  // namespace jax_topk
