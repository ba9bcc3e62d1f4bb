// A warpgroup's results, from registers through shared memory to the copy engine. With two boxes,
// it fills one while the last is on its way. It does not wait for the final ones.
#pragma once

#include "ops/matmul/pipeline.cuh"

namespace jax_topk {

using OutgoingRows = RaggedRows<kOutgoingRows>;

// A thread's sums of one panel, rounded. Pair 2j + h has its two rows among rows 8j to 8j + 7, in
// the first or the second of its columns.
using Pairs = uint32_t[kMaxTileRows / 4];

template <typename Element, int kRows>
JAX_TOPK_DEVICE void round_sums(const Sums& sums, Pairs& pairs) {
#pragma unroll
  for (int i = 0; i < kMaxTileRows / 4; ++i) {
    pairs[i] = i < kRows / 4 ? round_pair<Element>(sums[2 * i], sums[2 * i + 1]) : 0;
  }
}

class TileWriter {
 public:
  template <int kBits, typename Storage>
  JAX_TOPK_DEVICE explicit TileWriter(const Ring<kBits, Storage>& ring)
      : box_(shared_address(ring.storage().outgoing + ring.consumer())),
        barrier_(kWriterBarriers + ring.consumer()),
        warp_(ring.consumer_warp() % 4),
        step_((Storage::kBoxes - 1) * sizeof(ring.storage().outgoing[0][0])),
        has_two_boxes_(Storage::kBoxes == 2) {}

  // Every thread calls `fill(box)`, and then one `store(box)`.
  template <typename Fill, typename Store>
  JAX_TOPK_DEVICE void send(Fill fill, Store store) {
    if (warp_ == 0 && is_elected())
      has_two_boxes_ ? wait_for_stored_boxes<1>() : wait_for_stored_boxes<0>();
    sync_warpgroup(barrier_);
    fill(box_);
    fence_async_proxy();
    sync_warpgroup(barrier_);
    if (warp_ == 0 && is_elected()) store(box_);
    box_ += step_;
    step_ = -step_;
  }

  // 64 columns, of which this warp has two runs of eight: adjacent ones, or `apart` by 32 columns.
  // `pair(i)` gives what `Pairs` would hold.
  template <typename Pair>
  JAX_TOPK_DEVICE void write(const OutgoingRows& to, RowRange rows, int32_t column, bool apart,
                             Pair pair) {
    const uint32_t run = lane_id() / 8 % 2, vector = apart ? 4 * run + warp_ : 2 * warp_ + run;
    const uint32_t offset = swizzled(lane_id() / 16 * 8 + lane_id() % 8, vector);
#pragma unroll
    for (int top = 0; top < kMaxTileRows; top += kOutgoingRows) {
      if (top >= rows.count) break;
      uint32_t words[kOutgoingRows / 4];
#pragma unroll
      for (int i = 0; i < kOutgoingRows / 4; ++i) words[i] = pair(top / 4 + i);
      const auto fill = [&](uint32_t box) {
#pragma unroll
        for (int i = 0; i < kOutgoingRows / 4; i += 4) {
          store_transposed(box + offset + 4 * i * kBoxBytes,
                           {words[i], words[i + 1], words[i + 2], words[i + 3]});
        }
      };
      send(fill, [&](uint32_t box) {
        store_box(to.map, to.corner(rows.entry, rows.first + top, rows.count - top, column), box);
      });
    }
  }

  JAX_TOPK_DEVICE void write(const OutgoingRows& to, RowRange rows, int32_t column,
                             const Pairs& pairs) {
    write(to, rows, column, false, [&](int i) { return pairs[i]; });
  }

 private:
  uint32_t box_, barrier_;
  int32_t warp_;
  int32_t step_;  // To the other box.
  bool has_two_boxes_;
};

}  // namespace jax_topk
