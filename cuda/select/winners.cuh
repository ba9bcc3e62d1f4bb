// From candidates in shared memory to a row of the result.
#pragma once

#include "collectives/cluster.cuh"
#include "select/bucket_sort.cuh"

namespace jax_topk {

template <typename Bits>
JAX_TOPK_DEVICE void write_few_by_position(const Row<Bits>& row, const KeyIndex* winners) {
  __syncthreads();
  SharedList{winners, row.winners}.for_each([&](KeyIndex item) {
    uint32_t place = 0;
#pragma unroll 8
    for (uint32_t other = 0; other < row.winners; ++other) {
      place = count_preceding(place, index_of(winners[other]), index_of(item));
    }
    row.write(place, item);
  });
}

struct ListRanges {
  KeyRange items;
  MinMax positions;
};

// Turns the sorter's `count` candidates, none worse than `cutoff`, from how they were stored into
// their items.
template <typename ToItem>
JAX_TOPK_DEVICE ListRanges make_items(const BucketSort& sorter, uint32_t count, KeyIndex cutoff,
                                      ToItem to_item) {
  MinMax halves[2];  // Of the keys, and of the positions.
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
    const KeyIndex item = sorter.items()[i] = to_item(sorter.items()[i]);
    halves[0].include(key_of(item));
    halves[1].include(index_of(item));
  }
  block_min_max(halves, sorter.storage().min_max);
  KeyRange all = range_of(halves[0], count);
  all.worst = min(cutoff, make_item(halves[0].max, halves[1].max));
  return {all, halves[1]};
}

JAX_TOPK_DEVICE BestFirstOverGaps order_over_gaps(const BucketSort& sorter, uint32_t count,
                                                  KeyRange all) {
  ClosedKeys closed({key_of(all.best), key_of(all.worst)});
  ClosedKeys::Others others[1];
  __syncthreads();
  SharedList{sorter.items(), count}.for_each(
      [&](KeyIndex item) { closed.include(item, others[0]); });
  block_min_max(others, sorter.storage().min_max);
  closed.close(others[0]);
  return {all, closed, sorter.bins()};
}

// Writes the best of those candidates. A sorted result can be shared among `writers` that all
// have them.
template <typename Bits, typename ToItem>
JAX_TOPK_DEVICE void write_winners(const Row<Bits>& row, const BucketSort& sorter, uint32_t count,
                                   KeyIndex cutoff, ToItem to_item, Cluster writers = {0, 1}) {
  const ListRanges ranges = make_items(sorter, count, cutoff, to_item);
  const KeyRange& all = ranges.items;
  const bool is_sorted = row.problem.sorted;
  if (is_sorted || row.winners <= kMaxWinnersToCount) {
    const auto emit = [&](uint32_t place, KeyIndex item) {
      if (is_sorted) return row.write(place, item);
      sorter.items()[place] = item;
    };
    const auto edge = [&](uint32_t block) {
      return row.winners * block >> (__ffs(writers.blocks) - 1);
    };
    const Places own{edge(writers.block), edge(writers.block + 1)};
    const MinMax keys{key_of(all.best), key_of(all.worst)};
    if (row.problem.codec.is_of_floats() && count >= kMinItemsOverGaps &&
        ZeroGap(keys).may_lie_within(keys)) {
      sorter.run(order_over_gaps(sorter, count, all), count, own, emit);
    } else {
      sorter.run(BestFirst{Binning(all.best, all.worst, sorter.bins())}, count, own, emit);
    }
    if (!is_sorted) write_few_by_position(row, sorter.items());
  } else {
    const SharedList list{sorter.items(), count};
    const KeyIndex last_winner =
        select_rank(list, all, row.winners, row.winners, sorter.storage()).worst;
    sorter.run(ByPosition(last_winner, ranges.positions, sorter.bins()), count, {0, row.winners},
               [&](uint32_t place, KeyIndex item) { row.write(place, item); });
  }
}

// Writes the best items of `source`, whatever they are. `all` is their range. A barrier must come
// first.
template <typename Bits, typename Source>
JAX_TOPK_DEVICE void select_from(const Row<Bits>& row, const Source& source, KeyRange all,
                                 const SortLayout& layout, SelectStorage& storage) {
  const KeyRange kept = select_rank(source, all, row.winners, layout.capacity, storage);
  const BucketSort sorter(layout, storage);
  if (threadIdx.x == 0) storage.listed = 0;
  __syncthreads();
  source.for_each([&](KeyIndex item) {
    if (item <= kept.worst) sorter.items()[atomicAdd(&storage.listed, 1u)] = item;
  });
  __syncthreads();
  write_winners(row, sorter, kept.through(), kept.worst, [](KeyIndex item) { return item; });
}

// For when the sample misleads: a few more reads of the row, by one block. The kernel's shared
// memory must start with its SelectStorage, since one passed in would lose its address space.
template <typename Bits>
JAX_TOPK_COLD void select_without_sample(const TopKProblem& problem, int64_t number,
                                         const SortLayout& layout) {
  const Row<Bits> row(problem, number);
  auto& storage = shared<SelectStorage>();
  select_from(row, row, range_of_all(row, row.length(), storage), layout, storage);
}

}  // namespace jax_topk
