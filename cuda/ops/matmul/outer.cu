// The weights' gradient. A tile of it sums over all of one group's rows in order, so it needs no
// atomics, and an empty group's is zero.
#include "ops/matmul/tile_walk.cuh"
#include "ops/matmul/tile_writer.cuh"

namespace jax_topk {
namespace {

constexpr int kLeftPanels = 2, kTileRows = kLeftPanels * kPanel, kPanelBytes = kPanel * kBoxBytes;

struct OuterArguments : OuterProblem {
  int32_t cluster;
  RaggedRows<kPanel> left_boxes, right_boxes;
  OutgoingRows sum_boxes;
};

JAX_TOPK_DEVICE void produce(const OuterArguments& problem, Ring<kPlainBits>& ring) {
  const auto &left = problem.left_boxes, &right = problem.right_boxes;
  const auto tiles_down = [&](uint32_t) {
    return ceil_div<uint32_t>(problem.left_columns, kTileRows);
  };
  TileWalk walk(problem, false, ceil_div(problem.right_columns, kTileColumns), problem.cluster);
  walk.for_each(tiles_down, [&](const TilePlace& place) {
    const int32_t entry = place.entry, top = place.down * kTileRows;
    const Tile tile{{entry, place.group * problem.left_columns + top,
                     min(problem.left_columns - top, kTileRows)},
                    kTileRows,
                    place.group,
                    place.across * kTileColumns,
                    ceil_div(place.group_rows, kPanel)};
    const int left_panels = ceil_div(tile.rows.count, kPanel);
    const int panels =
        ring.loaded_panels(ceil_div(problem.right_columns - tile.first_column, kPanel), kPanels);
    const auto load_boxes = [&](int32_t step) {
      const int32_t row = place.first_row + step * kPanel, rows = place.group_rows - step * kPanel;
      ring.filled().arrive_expecting((left_panels + panels) * kPanelBytes);
#pragma unroll
      for (int p = 0; p < kPanels && p < panels; ++p) {
        ring.load_right(p, right.map,
                        right.corner(entry, row, rows, tile.first_column + p * kPanel));
      }
#pragma unroll
      for (int p = 0; p < kLeftPanels && p < left_panels; ++p) {
        load_box(ring.left() + p * kPanelBytes, left.map,
                 left.corner(entry, row, rows, top + p * kPanel), ring.filled());
      }
    };
    ring.fill(tile, load_boxes, [](int32_t) {});
  });
}

template <typename Element>
__global__ void __launch_bounds__(kMatmulThreads, 1)
    grouped_outer(const __grid_constant__ OuterArguments problem) {
  Ring<kPlainBits> ring(problem.cluster, false);
  TileWriter writer(ring);
  const auto consume = [&](const Tile& tile) JAX_TOPK_INLINED {
    OwnSums sums = {};
    if (tile.steps > 0) multiply_steps<Element, kTileRows, true, true>(ring, tile.steps, sums);
#pragma unroll
    for (int p = 0; p < kOwnPanels; ++p) {
      Pairs pairs;
      round_sums<Element, kTileRows>(sums[p], pairs);
      writer.write(problem.sum_boxes, tile.rows,
                   tile.first_column + (ring.first_panel() + p) * kPanel, pairs);
    }
  };
  ring.run([&] { produce(problem, ring); }, consume);
}

}  // namespace

void launch_outer(Stream& stream, const OuterProblem& problem, const DeviceLimits& device) {
  OuterArguments arguments{problem};
  BoxEncoder encoder(problem);
  encoder.encode(arguments.left_boxes, problem.left, problem.left_columns);
  encoder.encode(arguments.right_boxes, problem.right, problem.right_columns);
  encoder.encode(arguments.sum_boxes, problem.sums, problem.right_columns);
  if (!encoder.succeeded()) return stream.refuse(kNeedsHopper);
  const int64_t down = ceil_div(problem.left_columns, kTileRows);
  // Under an odd number of tiles, a cluster would leave a block idle.
  arguments.cluster = down % 2 == 0 ? min(2, device.cluster_blocks) : 1;
  const int64_t tiles = problem.groups * down * ceil_div(problem.right_columns, kTileColumns);
  stream.launch(
      problem.type == ElementType::kFloat16 ? grouped_outer<Float16> : grouped_outer<Bfloat16>,
      matmul_launch<kPlainBits>(problem.stack, arguments.cluster, tiles, device), arguments);
}

}  // namespace jax_topk
