// Finds a block's tiles from the groups' sizes alone, so that no kernel has to list them first.
#pragma once

#include "collectives/warp.cuh"
#include "ops/matmul/matmul.h"

namespace jax_topk {

struct TilePlace {
  int32_t entry;                  // Of the stack.
  int32_t group;                  // One past the last for the rows that no group has.
  int32_t first_row, group_rows;  // The group's.
  int32_t height;                 // The group's, in tiles.
  int32_t down, across;           // The tile's place in the group's result.
};

// Tiles are numbered group by group, and dealt to the blocks in turn, so that those of a cluster
// lie one above the other. A warp holds 32 groups at a time, one in each lane.
class TileWalk {
 public:
  JAX_TOPK_DEVICE TileWalk(const GroupedRows& problem, bool visits_spare_rows, uint32_t across,
                           uint32_t cluster)
      : problem_(problem),
        groups_(problem.groups + visits_spare_rows),
        across_(across),
        cluster_(cluster) {}

  // Calls `visit(tile)`. A group of n rows is `tiles_down(n)` tiles high, or one more to give each
  // block of a cluster one.
  template <typename TilesDown, typename Visit>
  JAX_TOPK_DEVICE void for_each(TilesDown tiles_down, Visit visit) {
    const uint32_t blocks = gridDim.x / problem_.stack;
    const int32_t entry = blockIdx.x / blocks;
    const auto height = [&](uint32_t rows) { return round_up(tiles_down(rows), cluster_); };
    uint32_t index = blockIdx.x % blocks;
    for (int32_t first = 0; first < groups_; first += 32) {
      const int32_t group = first + lane_id();
      advance(entry, group);
      const uint32_t tiles = group < groups_ ? height(rows_) * across_ : 0;
      const uint32_t end = warp_inclusive_sum(tiles), total = __shfl_sync(kAllLanes, end, 31);
      for (; index < total; index += blocks) {
        const int32_t lane = __popc(__ballot_sync(kAllLanes, end <= index));
        const auto of_group = [&](uint32_t own) { return __shfl_sync(kAllLanes, own, lane); };
        TilePlace tile{entry, first + lane, int32_t(of_group(end_row_ - rows_)),
                       int32_t(of_group(rows_))};
        tile.height = height(tile.group_rows);
        place(tile, index - of_group(end - tiles));
        visit(tile);
      }
      index -= total;
    }
  }

 private:
  // Every partial sum is cut at the last row, so no sizes can overflow it.
  JAX_TOPK_DEVICE void advance(int32_t entry, int32_t group) {
    const uint32_t limit = problem_.rows, start = __shfl_sync(kAllLanes, end_row_, 31);
    const int32_t size =
        group < problem_.groups ? __ldg(problem_.sizes.at<int32_t>(entry) + group) : problem_.rows;
    uint32_t through = clamp(size, 0, problem_.rows);
#pragma unroll
    for (uint32_t step = 1; step < 32; step *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, through, step);
      if (lane_id() >= step) through = min(through + earlier, limit);
    }
    end_row_ = min(start + through, limit);
    const uint32_t before = __shfl_up_sync(kAllLanes, end_row_, 1);
    rows_ = end_row_ - (lane_id() ? before : start);
  }

  JAX_TOPK_DEVICE void place(TilePlace& tile, uint32_t index) const {
    const uint32_t band = index / (kBandTiles * across_), top = band * kBandTiles;
    const uint32_t band_height = min(tile.height - top, kBandTiles), within = index - top * across_;
    tile.down = top + within % band_height;
    tile.across = within / band_height;
  }

  const GroupedRows& problem_;
  int32_t groups_;
  uint32_t across_, cluster_;
  uint32_t rows_ = 0, end_row_ = 0;  // Of this lane's group.
};

}  // namespace jax_topk
