// A block's sample of a row, and the cutoffs that it suggests. strata.h has the scheme.
#pragma once

#include <type_traits>

#include "select/block_select.cuh"
#include "select/filter.cuh"
#include "select/strata.h"

namespace jax_topk {

// With more than two loads in flight, and a tile on its way too, registers would spill.
template <typename Bits, int kInFlight = 2>
class Sample {
 public:
  static constexpr int kLength = Vector<Bits>::kLength;

  JAX_TOPK_DEVICE Sample(const Row<Bits>& row, uint32_t max_depth, SelectStorage& storage)
      : row_(row),
        storage_(storage),
        size_(row.vectors, row.length(), row.winners, blockDim.x, max_depth),
        strata_(row.vectors, size_.vectors(), row.problem.sample_seed) {
    spread_ = __clz(max(1u, size_.vectors()) * kLength - 1);
    if (threadIdx.x < size_.threads) draw();
  }

  // How many of the sampled entries should be winners.
  JAX_TOPK_DEVICE float expected() const {
    return rough_quotient(static_cast<float>(size_.vectors() * kLength) * row_.winners,
                          row_.length());
  }

  // How many groups should hold one: winners that share a group count once.
  JAX_TOPK_DEVICE float expected_groups() const {
    const float load = rough_quotient(expected(), max(1u, groups()));
    return expected() * (1 - 0.5f * (1 - rough_quotient(1, size_.depth)) * load);
  }

  // An item of the row that about `rank` groups are as good as, and no fewer. It takes in all ties
  // of its vector, so that a vector can be tested as one. A barrier must come before another.
  JAX_TOPK_DEVICE KeyIndex cutoff(float rank) const {
    if (rank >= groups()) return __syncthreads(), kWorstItem;
    const uint32_t whole = max(1u, static_cast<uint32_t>(rank));
    const KeyIndex found =
        select_rank(*this, range_around(whole), whole, whole + rank_tolerance(whole), storage_)
            .worst;
    const uint32_t stratum = (index_of(found) >> spread_) / kLength;
    if (stratum + 1 >= size_.vectors()) return make_item(key_of(found), ~0u);
    const uint32_t next_vector = row_.first_vector + strata_.draw(stratum) + 1;
    return make_item(key_of(found), (next_vector * kLength << row_.spread) - 1);
  }

  // One that a few more than k entries should meet. `rank_scale` corrects a misled sample.
  JAX_TOPK_DEVICE KeyIndex usual_cutoff(float rank_scale = 1) const {
    return cutoff(rank_scale * (expected() + sample_margin(expected(), kDeviations, kLength)));
  }

  // The items have positions within the sample, which keep the row's order.
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
    if (threadIdx.x >= size_.threads) return;
#pragma unroll
    for (int place = 0; place < kLength; ++place) {
      const uint32_t position = static_cast<Bits>(best_[place]) * kLength + place;
      visit(make_item(best_[place] >> kKeyBits, position << spread_));
    }
  }

 private:
  static constexpr int kKeyBits = 8 * sizeof(Bits);
  using Entry =
      std::conditional_t<sizeof(Bits) == 2, uint32_t, uint64_t>;  // A key above a stratum.

  JAX_TOPK_DEVICE uint32_t groups() const { return size_.threads * kLength; }

  // If `rank` sets of threads each have a key as good as some bound, that rank's is too. A range
  // that ends there saves a round of radix select. Its count is an upper bound.
  JAX_TOPK_DEVICE KeyRange range_around(uint32_t rank) const {
    if (rank > blockDim.x || size_.threads < blockDim.x)
      return range_of_all(*this, groups(), storage_);
    uint32_t least = ~0u;
#pragma unroll
    for (const Entry best : best_) least = min<uint32_t>(least, best >> kKeyBits);
#pragma unroll
    for (uint32_t lanes = 1; lanes < 32; lanes *= 2) {
      if (2 * lanes * rank <= blockDim.x)
        least = min(least, __shfl_xor_sync(kAllLanes, least, lanes));
    }
    MinMax keys[1] = {{least, least}};
    block_min_max(keys, storage_.min_max);
    return range_of(keys[0], groups());
  }

  // Winners hide behind each other if a row's period sends them to the same groups. So each round
  // deals its strata out to the threads in another order, and each vector is shuffled.
  JAX_TOPK_DEVICE uint32_t stratum_in(uint32_t round) const {
    if (round == 0) return threadIdx.x;
    const uint32_t luck = strata_.luck(~round);
    return round * blockDim.x +
           ((threadIdx.x * (luck >> 12 | 1) + (luck >> 22)) & (blockDim.x - 1));
  }

  JAX_TOPK_DEVICE static Vector<Bits> shuffled(uint4 words, uint32_t luck) {
    if (luck & 1 << 12) words = {words.y, words.x, words.w, words.z};
    if (luck & 1 << 13) words = {words.z, words.w, words.x, words.y};
    Vector<Bits> entries = Vector<Bits>::of(words);
    if constexpr (sizeof(Bits) == 2) {
#pragma unroll
      for (uint32_t& word : entries.words) {
        word = __byte_perm(word, 0, luck & 1 << 14 ? 0x1032 : 0x3210);
      }
    }
    return entries;
  }

  JAX_TOPK_DEVICE void draw() {
#pragma unroll
    for (Entry& best : best_) best = ~Entry{0};
#pragma unroll 1
    for (uint32_t first = 0; first < size_.depth; first += kInFlight) {
      uint4 loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= size_.depth) break;
        const uint32_t vector = row_.first_vector + strata_.draw(stratum_in(first + i));
        loaded[i] = load_streaming(row_.address_of(vector));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= size_.depth) break;
        const uint32_t stratum = stratum_in(first + i);
        const Vector<Bits> entries = shuffled(loaded[i], strata_.luck(stratum));
#pragma unroll
        for (int place = 0; place < kLength; ++place) {
          const Entry key = row_.problem.codec.template key<Bits>(entries[place]);
          best_[place] = min(best_[place], key << kKeyBits | stratum);
        }
      }
    }
  }

  const Row<Bits>& row_;
  SelectStorage& storage_;
  SampleSize size_;
  Strata strata_;
  int spread_;
  Entry best_[kLength];
};

// The usual cutoff, for a row that `reader` is about to read.
template <typename Bits>
JAX_TOPK_DEVICE KeyIndex estimate_cutoff(const Row<Bits>& row, const TileReader<Bits>& reader,
                                         SamplingPlan plan, SelectStorage& storage) {
  const Sample<Bits> sample(row, plan.depth, storage);
  reader.look_ahead(plan.tiles_ahead);  // Any sooner would delay the sample's own loads.
  return sample.usual_cutoff();
}

}  // namespace jax_topk
