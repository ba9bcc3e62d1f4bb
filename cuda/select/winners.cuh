// From candidates in shared memory to a row of the result.
#pragma once

#include "select/bucket_sort.cuh"

namespace jax_topk {

// Sorting this many and then comparing all their pairs beats a descent and a sort by position.
constexpr uint32_t kMostWinnersToCount = 64;

template <typename Bits>
JAX_TOPK_DEVICE void write_few_by_position(const Row<Bits>& row, const Word* winners) {
  __syncthreads();
  SharedList{winners, row.winners}.for_each([&](Word word) {
    uint32_t place = 0;
#pragma unroll 8
    for (uint32_t other = 0; other < row.winners; ++other) {
      place = count_preceding(place, low_half(winners[other]), low_half(word));
    }
    row.write(place, word);
  });
}

// Writes the best of the sorter's `count` candidates, none worse than `cutoff`. `to_word` turns a
// candidate as it was stored into its word.
template <typename Bits, typename ToWord>
JAX_TOPK_DEVICE void write_winners(const Row<Bits>& row, const BucketSort& sorter, uint32_t count,
                                   Word cutoff, ToWord to_word) {
  BlockScratch& scratch = BlockScratch::get();
  Extent halves[2];
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
    const Word word = sorter.words()[i] = to_word(sorter.words()[i]);
    halves[0].include(high_half(word));
    halves[1].include(low_half(word));
  }
  block_extents(halves, scratch.extents);
  Bracket all = bracket_of(halves[0], count);
  all.worst = lesser(cutoff, make_word(halves[0].most, halves[1].most));

  const bool is_sorted = row.problem.sorted;
  if (is_sorted || row.winners <= kMostWinnersToCount) {
    const auto emit = [&](uint32_t place, Word word) {
      if (is_sorted) return row.write(place, word);
      sorter.words()[place] = word;
    };
    sorter.run(BestFirst{Binning(all.best, all.worst, sorter.bins())}, count, row.winners, emit);
    if (!is_sorted) write_few_by_position(row, sorter.words());
  } else {
    const SharedList list{sorter.words(), count};
    const Word last_winner = descend(list, all, row.winners, row.winners, scratch).worst;
    sorter.run(ByPosition(last_winner, halves[1], sorter.bins()), count, row.winners,
               [&](uint32_t place, Word word) { row.write(place, word); });
  }
}

// Writes the best words of `source`, whatever they are. `all` brackets them, after a barrier.
template <typename Bits, typename Source>
JAX_TOPK_DEVICE void select_from(const Row<Bits>& row, const Source& source, Bracket all,
                                 SharedLayout layout) {
  BlockScratch& scratch = BlockScratch::get();
  const Bracket kept = descend(source, all, row.winners, layout.capacity, scratch);
  const BucketSort sorter(layout);
  if (threadIdx.x == 0) scratch.count = 0;
  __syncthreads();
  source.for_each([&](Word word) {
    if (word <= kept.worst) sorter.words()[atomicAdd(&scratch.count, 1u)] = word;
  });
  __syncthreads();
  write_winners(row, sorter, kept.through(), kept.worst, [](Word word) { return word; });
}

// The way out when the sample misleads: a few more reads of the row, by one block.
template <typename Bits>
JAX_TOPK_COLD void select_without_sample(const TopKProblem& problem, int64_t number,
                                         SharedLayout layout) {
  const Row<Bits> row(problem, number);
  select_from(row, row, bracket_all(row, row.length(), BlockScratch::get()), layout);
}

}  // namespace jax_topk
