// Each row has a lane, and every entry is inserted among the best of its lane with no branch.
#include "abreast.h"

#include <algorithm>
#include <utility>

#include "vectorised.h"

namespace jax_topk {
namespace {

template <typename Value>
using Lanes = Value[kLanes];

// The best k items of each lane, in order.
class BestItems {
 public:
  explicit BestItems(int k) : k_(k) {}

  // It overwrites `items`.
  void insert(Lanes<KeyIndex>& items) {
    for (int place = 0; place < filled_; ++place) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const KeyIndex item = items[lane], other = best_[place][lane];
        best_[place][lane] = min(item, other);
        items[lane] = max(item, other);
      }
    }
    if (filled_ < k_) std::copy_n(items, kLanes, best_[filled_++]);
  }

  void order_by_index() {
    for (int place = 0, count = std::exchange(filled_, 0); place < count; ++place) {
      Lanes<KeyIndex> items;
      std::transform(best_[place], best_[place] + kLanes, items, swap_halves);
      insert(items);
    }
    for (int place = 0; place < filled_; ++place) {
      for (KeyIndex& item : best_[place]) item = swap_halves(item);
    }
  }

  KeyIndex at(int place, int lane) const { return best_[place][lane]; }

  // Writes the first `count` lanes to the rows from `first` on.
  template <typename Bits>
  void write(const TopKProblem& result, int64_t first, int count) {
    for (; filled_ < k_; ++filled_) std::fill_n(best_[filled_], kLanes, kWorstItem);
    for (int place = 0; place < k_; ++place) {
      Lanes<uint32_t> bits;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const KeyIndex item = best_[place][lane];
        const uint32_t own = result.codec.bits<Bits>(key_of(item));
        bits[lane] = item == kWorstItem ? result.codec.padding : own;
      }
      for (int lane = 0; lane < count; ++lane) {
        result.write<Bits>((first + lane) * k_ + place, bits[lane], index_of(best_[place][lane]));
      }
    }
  }

 private:
  const int k_;
  int filled_ = 0;
  alignas(64) Lanes<KeyIndex> best_[kMaxKInALane];
};

// Lanes past `count` repeat the last row.
template <typename Bits>
void insert_rows(const TopKProblem& problem, int64_t first, int count, BestItems& best) {
  Lanes<const Bits*> rows;
  Lanes<uint32_t> begins, lengths;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t row = first + min(lane, count - 1);
    const Window window = problem.window(row);
    rows[lane] = problem.entries<Bits>(row, {0, problem.n});
    begins[lane] = window.begin, lengths[lane] = window.length;
  }
  for (int32_t column = 0; column < problem.n; ++column) {
    Lanes<uint32_t> bits;
    for (int lane = 0; lane < kLanes; ++lane) bits[lane] = rows[lane][column];
    Lanes<KeyIndex> items;
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      const KeyIndex item = make_item(problem.codec.key<Bits>(bits[lane]), column);
      items[lane] = column - begins[lane] < lengths[lane] ? item : kWorstItem;
    }
    best.insert(items);
  }
}

// The problem is a copy, which no store can alias.
template <typename Bits>
void select_lanes(const TopKProblem problem, int64_t first, int count) {
  BestItems best(problem.k);
  insert_rows<Bits>(problem, first, count, best);
  if (!problem.sorted) best.order_by_index();
  best.write<Bits>(problem, first, count);
}

template <typename Bits>
void select_lanes(const MaskProblem problem, int64_t first, int count) {
  const TopKProblem& input = problem.input;
  BestItems best(input.k);
  insert_rows<Bits>(input, first, count, best);
  uint8_t* mask = problem.mask + first * input.n;
  std::fill_n(mask, count * input.n, 0);
  for (int lane = 0; lane < count; ++lane, mask += input.n) {
    const int32_t k = min(problem.k(first + lane), input.window(first + lane).length);
    // A loop that ended at the row's own k would be mispredicted. Places past it change nothing.
    for (int place = 0; place < input.k; ++place) {
      mask[min<uint32_t>(index_of(best.at(place, lane)), input.n - 1)] |= place < k;
    }
  }
}

template <typename Bits>
void select_lanes(const MergeProblem problem, int64_t first, int count) {
  BestItems best(problem.result.k);
  for (const Selection& selection : {problem.a, problem.b}) {
    Lanes<int64_t> rows;
    for (int lane = 0; lane < kLanes; ++lane) {
      rows[lane] = (first + min(lane, count - 1)) * selection.width;
    }
    for (int32_t column = 0; column < selection.width; ++column) {
      Lanes<uint32_t> bits;
      Lanes<int32_t> indices;
      for (int lane = 0; lane < kLanes; ++lane) {
        bits[lane] = static_cast<const Bits*>(selection.values)[rows[lane] + column];
        indices[lane] = selection.indices[rows[lane] + column];
      }
      Lanes<KeyIndex> items;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const KeyIndex item = make_item(problem.result.codec.key<Bits>(bits[lane]), indices[lane]);
        items[lane] = indices[lane] < 0 ? kWorstItem : item;
      }
      best.insert(items);
    }
  }
  best.write<Bits>(problem.result, first, count);
}

template <typename Problem>
JAX_TOPK_VECTORISED void select_stretch(const Problem& problem, int element_bytes, int64_t first,
                                        int64_t end) {
  with_element_bits(element_bytes, [&](auto bits) {
    for (; first < end; first += kLanes) {
      select_lanes<decltype(bits)>(problem, first, min<int64_t>(kLanes, end - first));
    }
  });
}

// No task but the last leaves a lane empty.
template <typename Problem>
void share_rows(const Problem& problem, const TopKShape& shape, const Workers& workers) {
  const int64_t cost = kLanes * (shape.n + kSortingCost * shape.k);
  workers.for_each_row(
      ceil_div<int64_t>(shape.rows, kLanes), cost, [&](int64_t first, int64_t end) {
        select_stretch(problem, shape.element_bytes, first * kLanes, min(end * kLanes, shape.rows));
      });
}

}  // namespace

void select_abreast(const TopKProblem& problem, const Workers& workers) {
  share_rows(problem, problem, workers);
}

void mask_abreast(const MaskProblem& problem, const Workers& workers) {
  share_rows(problem, problem.input, workers);
}

void merge_abreast(const MergeProblem& problem, const Workers& workers) {
  share_rows(problem, problem.result, workers);
}

}  // namespace jax_topk
