// The frame of every kernel here. A block stays on its multiprocessor for all its tiles. One
// warpgroup fills a ring of stages in shared memory and runs ahead into the next tile, while two
// multiply, together or by turns.
//
// A tile has 256 columns and up to 144 rows, and is computed transposed: the instruction's free
// width is then the tile's height, which can follow a group's size. A stage holds 64 of the summed
// axis: four square panels of the right operand, and the left operand's rows.
//
// The L2 cache can barely feed such tiles. So two blocks, one above the other, may form a cluster
// in which each loads half of the panels for both.
#pragma once

#include "arch/wgmma.cuh"

#include "collectives/warp.cuh"
#include "ops/matmul/boxes.cuh"

namespace jax_topk {

constexpr int kWarpgroup = 128, kConsumers = 2, kMatmulThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kCopiers = kWarpgroup - 32;
constexpr int kOwnPanels = 2, kPanels = kConsumers * kOwnPanels;
constexpr int kTileColumns = kPanels * kPanel, kMaxTileRows = kMaxProductColumns;
constexpr int kSlices = kPanel / kProductDepth;
constexpr int kOutgoingRows = 48;
// The first of the numbered barriers, of which each consumer has one.
constexpr int kWriterBarriers = 1, kTurnBarriers = kWriterBarriers + kConsumers;
constexpr int kPlainBits = 16;
constexpr int kHopperSharedBytes = 227 << 10;

using OwnSums = Sums[kOwnPanels];

struct RowRange {
  int32_t entry, first, count;
};

// Finding a tile takes about a microsecond. So the producer, which has time to spare, passes it on
// with the tile's first stage.
struct alignas(16) Tile {
  RowRange rows;   // Of the result.
  int32_t height;  // The rows that are multiplied.
  int32_t group, first_column;
  int32_t steps;  // One stage each. With none the tile is zero, and takes an empty stage.
};

// `kBits` is the width of the right operand's elements. Smaller tiles leave room for larger
// boxes, or more stages.
template <int kBits, int kTileRows = kMaxTileRows, int kTilePanels = kPanels,
          int kBoxRows = kOutgoingRows, int kOwnBoxes = 2>
struct MatmulStorage {
  struct Stage {
    unsigned char right[kTilePanels][kPanel * kPanel * kBits / 8], left[kTileRows * kBoxBytes];
  };
  using Outgoing = unsigned char[kConsumers][kOwnBoxes][kBoxRows * kBoxBytes];
  static constexpr int kPanels = kTilePanels, kBoxes = kOwnBoxes;
  static constexpr int kStages = (kHopperSharedBytes - sizeof(Outgoing)) /
                                 (sizeof(Stage) + sizeof(Tile) + 2 * sizeof(uint64_t));

  Stage stages[kStages];
  Outgoing outgoing;
  Tile tiles[kStages];
  uint64_t filled[kStages], emptied[kStages];
};

// The first lane's value. The compiler then knows that every lane has the same.
JAX_TOPK_DEVICE int32_t uniform(int32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// A consumer thread has the sums of this column of each of its panels, and of the one 8 further on.
JAX_TOPK_DEVICE int32_t column_in_panel() { return warp_id() % 4 * 16 + lane_id() / 4; }

// One thread's place in the ring.
template <int kBits, typename Storage = MatmulStorage<kBits>>
class Ring {
 public:
  JAX_TOPK_DEVICE Ring(uint32_t cluster, bool threads_copy)
      : cluster_(cluster), threads_copy_(threads_copy), warp_(uniform(warp_id())) {}

  // The swizzle repeats every 1024 bytes of address.
  JAX_TOPK_DEVICE static Storage& storage() {
    extern __shared__ __align__(1024) unsigned char matmul_storage[];
    return *reinterpret_cast<Storage*>(matmul_storage);
  }

  // `produce()` calls `fill` for each of the block's tiles, and `consume(tile)` reads them.
  // With `threads_copy` all of the producer's warps take part, and otherwise only the first.
  // By turns, one consumer alone reads a tile, and `consume()` finds all of its own.
  template <bool kByTurns = false, typename Produce, typename Consume>
  JAX_TOPK_DEVICE void run(Produce produce, Consume consume) {
    constexpr int kReadingWarps = (kByTurns ? 1 : kConsumers) * kWarpgroup / 32;
    // A whole tile needs more registers, and so does decoding.
    constexpr int kConsumerRegisters = kByTurns ? 232 : kBits == kPlainBits ? 216 : 224;
    if (threadIdx.x < Storage::kStages) {
      Barrier{shared_address(storage().filled + threadIdx.x)}.init(1 + threads_copy_ * kCopiers);
      Barrier{shared_address(storage().emptied + threadIdx.x)}.init(cluster_ * kReadingWarps);
      publish_barriers();
      fence_async_proxy();
    }
    cluster_arrive();
    cluster_wait();
    if (warp_ < kWarpgroup / 32) {
      release_registers_down_to<kLaneRegisters - kConsumers * kConsumerRegisters>();
      if (threads_copy_ || warp_ == 0) {
        produce();
        if (!kByTurns) fill(Tile{{}, 0, 0, 0, kNoMoreTiles}, [](int32_t) {}, [](int32_t) {});
      }
      wait_for_copies();
    } else {
      claim_registers_up_to<kConsumerRegisters>();
      if constexpr (kByTurns) {
        consume();
      } else {
        for (Tile tile = next_tile(); tile.steps != kNoMoreTiles; tile = next_tile()) consume(tile);
      }
      wait_for_stored_boxes<0>();
    }
    // The other block may still arrive at this one's barriers.
    if (cluster_ > 1) __cluster_barrier_arrive(), cluster_wait();
  }

  // For each step, one thread calls `load_boxes(step)`, which must arrive at `filled()`, and with
  // `threads_copy` the other warps call `copy(step)`.
  template <typename LoadBoxes, typename Copy>
  JAX_TOPK_DEVICE void fill(const Tile& tile, LoadBoxes load_boxes, Copy copy) {
    int32_t step = 0;
#pragma unroll 1
    do {
      emptied().wait(lap_ ^ 1);
      __syncwarp();  // A lane that fell two laps behind would wait for a phase that has passed.
      if (warp_ > 0) {
        if (step < tile.steps) copy(step);
        filled().arrive_after_copies();
      } else if (is_elected()) {
        if (step == 0) storage().tiles[place_] = tile;
        step < tile.steps ? load_boxes(step) : filled().arrive_expecting(0);
      }
      advance();
    } while (++step < tile.steps);
  }

  JAX_TOPK_DEVICE int32_t consumer_warp() const { return warp_ - kWarpgroup / 32; }
  JAX_TOPK_DEVICE int32_t consumer() const { return consumer_warp() / 4; }
  JAX_TOPK_DEVICE int32_t first_panel() const { return consumer() * kOwnPanels; }

  JAX_TOPK_DEVICE typename Storage::Stage& stage() const { return storage().stages[place_]; }
  JAX_TOPK_DEVICE uint32_t left() const { return shared_address(stage().left); }
  JAX_TOPK_DEVICE uint32_t right(int panel) const { return shared_address(stage().right[panel]); }
  JAX_TOPK_DEVICE Barrier filled() const { return {shared_address(storage().filled + place_)}; }
  JAX_TOPK_DEVICE void wait_until_filled() const { filled().wait(lap_); }

  // Each consumer warp calls it once it has read the stage.
  JAX_TOPK_DEVICE void release() const {
    if (lane_id() == 0) emptied().arrive();
    if (lane_id() == 0 && cluster_ > 1) emptied().arrive_in(1 - blockIdx.x % 2);
  }

  // How many of a tile's panels to load, if `used` have columns of the result. The engine is slower
  // to fill the others with zeros than to copy. Each block of a cluster keeps one, and so its pace.
  JAX_TOPK_DEVICE int loaded_panels(int used, int all) const {
    return clamp<int>(used, cluster_, all);
  }

  // The bytes arrive whichever block of the cluster loads them.
  JAX_TOPK_DEVICE void load_right(int panel, const CUtensorMap& map, int4 corner) const {
    if (cluster_ == 1) {
      load_box(right(panel), map, corner, filled());
    } else if (panel % 2 == blockIdx.x % 2) {
      load_box_for_both(right(panel), map, corner, filled());
    }
  }

  JAX_TOPK_DEVICE void advance() {
    if (++place_ == Storage::kStages) place_ = 0, lap_ ^= 1;
  }

  // Past the stages that another consumer reads.
  JAX_TOPK_DEVICE void skip(uint32_t stages) {
    lap_ ^= (place_ + stages) / Storage::kStages % 2;
    place_ = (place_ + stages) % Storage::kStages;
  }

 private:
  static constexpr int kLaneRegisters = 504;  // Which the three warpgroups share.
  static constexpr int32_t kNoMoreTiles = -1;

  JAX_TOPK_DEVICE Barrier emptied() const { return {shared_address(storage().emptied + place_)}; }

  JAX_TOPK_DEVICE Tile next_tile() {
    wait_until_filled();
    // Only the lane that releases the stage reads it.
    const Tile read = lane_id() == 0 ? storage().tiles[place_] : Tile{};
    const Tile tile{{uniform(read.rows.entry), uniform(read.rows.first), uniform(read.rows.count)},
                    uniform(read.height),
                    uniform(read.group),
                    uniform(read.first_column),
                    uniform(read.steps)};
    if (tile.steps == 0) release(), advance();
    return tile;
  }

  uint32_t cluster_;
  bool threads_copy_;
  int32_t warp_;
  uint32_t place_ = 0, lap_ = 0;
};

struct Nothing {
  JAX_TOPK_DEVICE void operator()() const {}
};

// Adds the products of the next `steps` stages, of which there is at least one. It calls `ending()`
// while the last of them run.
template <typename Element, int kRows, bool kLeftAcross, bool kRightAcross, typename Storage,
          int kOwn, typename Ending = Nothing>
JAX_TOPK_DEVICE void multiply_steps(Ring<kPlainBits, Storage>& ring, int32_t steps,
                                    Sums (&sums)[kOwn], Ending ending = {}) {
  const int first_panel = kOwn == Storage::kPanels ? 0 : ring.first_panel();
  auto previous = ring;
  int32_t step = 0;
#pragma unroll 1
  do {
    ring.wait_until_filled();
    const SharedOperand<kLeftAcross> left(ring.left());
    begin_products();
#pragma unroll
    for (int i = 0; i < kSlices * kOwn; ++i) {
      const int panel = i % kOwn, slice = i / kOwn;
      const SharedOperand<kRightAcross> right(ring.right(first_panel + panel));
      start_product<Element, kRows>(sums[panel], right.slice(slice), left.slice(slice));
    }
    commit_products();
    wait_for_products<1>();
    if (step > 0) previous.release();
    previous = ring;
    ring.advance();
  } while (++step < steps);
  ending();
  wait_for_products<0>();
  previous.release();
#pragma unroll
  for (Sums& own : sums) pin(own);
}

constexpr const char* kNeedsHopper =
    "jax_topk: a CUDA product needs a Hopper GPU, and rows of whole 16-byte vectors";

template <int kBits, typename Storage = MatmulStorage<kBits>>
LaunchShape matmul_launch(int32_t stack, int cluster, int64_t max_tiles,
                          const DeviceLimits& device) {
  const int64_t waves = stack == 1 ? 1 : tuning_for(device, kMatmulTuning).stack_waves;
  const int64_t clusters =
      clamp<int64_t>(waves * device.multiprocessors / cluster / stack, 1, max_tiles);
  // It is also their limit, since the stream's may be that of a build for an older GPU.
  constexpr int kShared = sizeof(Storage);
  return {dim3(static_cast<unsigned>(stack * clusters * cluster)), kMatmulThreads, kShared, cluster,
          kShared};
}

}  // namespace jax_topk
