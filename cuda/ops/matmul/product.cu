// Each group's rows times that group's matrix. A tile sums over the whole depth in order, so a
// row's result does not depend on the tile's size or on the other rows.
#include "ops/matmul/epilogue.cuh"
#include "ops/matmul/gather.cuh"
#include "ops/matmul/mx_weights.cuh"
#include "ops/matmul/tile_walk.cuh"

namespace jax_topk {
namespace {

template <int kBits, bool kTransposed>
JAX_TOPK_DEVICE void load_boxes(const ProductArguments& problem, const Ring<kBits>& ring,
                                const Tile& tile, int32_t step) {
  const int32_t entry = tile.rows.entry, part = step >= problem.part_steps;
  const int32_t depth = (step - part * problem.part_steps) * kPanel;
  const bool gathers = problem.sources.data;
  const int used = ceil_div(problem.columns - tile.first_column, kPanel) << problem.is_paired;
  const int panels = ring.loaded_panels(used, problem.panels);
  ring.filled().arrive_expecting(panels * sizeof(ring.stage().right[0]) +
                                 !gathers * sizeof(ring.stage().left));
#pragma unroll
  for (int p = 0; p < kPanels && p < panels; ++p) {
    const GroupMatrices& right = problem.right_boxes[part + matrix_of(problem, p)];
    const int32_t column = column_of(problem, tile, p);
    ring.load_right(p, right.map,
                    kTransposed
                        ? right.corner(entry, tile.group, column, kBits == 4 ? depth / 2 : depth)
                        : right.corner(entry, tile.group, depth, column));
  }
  if (gathers) return;
  const auto& left = problem.left_boxes[part];
  load_box(ring.left(), left.map, left.corner(entry, tile.rows.first, tile.rows.count, depth),
           ring.filled());
}

// A group's tiles are equally high. That wastes few rows, and keeps the blocks in step: one that
// ran ahead would have to read from memory what the others share in the L2 cache.
JAX_TOPK_DEVICE Tile tile_at(const ProductArguments& problem, const TilePlace& place) {
  const int32_t height =
      round_up<uint32_t>(ceil_div<uint32_t>(place.group_rows, place.height), kProductColumnStep);
  const int32_t above = min(place.down * height, place.group_rows);
  return {{place.entry, place.first_row + above, min(place.group_rows - above, height)},
          height,
          place.group,
          place.across * problem.tile_width,
          place.group < problem.groups ? problem.steps : 0};
}

template <int kBits, bool kTransposed>
JAX_TOPK_DEVICE void produce(const ProductArguments& problem, Ring<kBits>& ring) {
  const auto tiles_down = [](uint32_t rows) { return ceil_div<uint32_t>(rows, kMaxTileRows); };
  const uint32_t across = ceil_div<uint32_t>(problem.columns, problem.tile_width);
  TileWalk walk(problem, problem.clears_spare_rows, across, problem.cluster);
  walk.for_each(tiles_down, [&](const TilePlace& place) {
    const Tile tile = tile_at(problem, place);
    const GatheredRows gathered(problem, tile.rows);
    ring.fill(
        tile, [&](int32_t step) { load_boxes<kBits, kTransposed>(problem, ring, tile, step); },
        [&](int32_t step) { gathered.copy(ring.left(), problem, tile.rows, step * kPanel); });
  });
}

template <typename Element, int kBits, bool kTransposed>
JAX_TOPK_DEVICE void consume(const ProductArguments& problem, const Tile& tile, Ring<kBits>& ring,
                             TileWriter& writer) {
  const TileBias bias(problem, tile, ring.first_panel());
  Pairs pairs[kOwnPanels] = {};
  // Each height keeps its sums in other registers, so they are rounded before the paths join.
  const auto multiply = [&](auto height) JAX_TOPK_INLINED {
    constexpr int kRows = decltype(height)::value;
    OwnSums sums = {};
    if constexpr (kBits == kPlainBits) {
      multiply_steps<Element, kRows, false, !kTransposed>(ring, tile.steps, sums);
    } else {
      decode_and_multiply<kRows>(problem, tile, ring, sums);
    }
    bias.add_to<kRows>(sums);
#pragma unroll
    for (int p = 0; p < kOwnPanels; ++p) round_sums<Element, kRows>(sums[p], pairs[p]);
  };
  // The loop that decodes is long, so it is compiled for half as many heights.
  constexpr int kHeightStep = kBits == kPlainBits ? kProductColumnStep : 2 * kProductColumnStep;
  if (tile.steps > 0) with_constant_columns<kHeightStep>(tile.height, multiply);
  if (ring.first_panel() < problem.panels)
    write_tile<Element>(problem, tile, ring.first_panel(), pairs, writer);
}

template <typename Element, int kBits, bool kTransposed>
__global__ void __launch_bounds__(kMatmulThreads, 1)
    grouped_product(const __grid_constant__ ProductArguments problem) {
  Ring<kBits> ring(problem.cluster, problem.sources.data);
  TileWriter writer(ring);
  // A small product is mostly latency, and these would be read one after the other.
  if (threadIdx.x == 0) prefetch_map(problem.right_boxes[0].map);
  if (threadIdx.x == 32)
    prefetch_map((problem.activated.data ? problem.activated_boxes : problem.sum_boxes[0]).map);
  if (32 * threadIdx.x < problem.groups)
    prefetch_to_l1(problem.sizes.at<int32_t>(0) + 32 * threadIdx.x);
  ring.run([&]() JAX_TOPK_INLINED { produce<kBits, kTransposed>(problem, ring); },
           [&](const Tile& tile) JAX_TOPK_INLINED {
             consume<Element, kBits, kTransposed>(problem, tile, ring, writer);
           });
}

template <typename Element, int kBits, bool kTransposed>
void launch(Stream& stream, const ProductProblem& problem, const DeviceLimits& device) {
  ProductArguments arguments{problem};
  arguments.is_paired = problem.right[1].data && !problem.left[1].data;
  const int64_t max_down =
      min<int64_t>(problem.rows, problem.rows / kMaxTileRows + int64_t{problem.groups} + 1);
  const auto max_tiles = [&](int panels) {
    return max_down * ceil_div(problem.columns, panels * kPanel / (1 + arguments.is_paired));
  };
  // With few tiles, the limit is how fast a multiprocessor reads. Narrow ones use twice as many.
  const bool has_few =
      kBits == kPlainBits && problem.stack * max_tiles(kOwnPanels) <= device.multiprocessors;
  arguments.panels = has_few ? kOwnPanels : kPanels;
  arguments.tile_width = arguments.panels * kPanel / (1 + arguments.is_paired);
  arguments.part_steps = ceil_div(problem.depth, kPanel);
  arguments.steps = arguments.part_steps * (problem.left[1].data ? 2 : 1);
  BoxEncoder encoder(problem);
  for (int i = 0; i < 2; ++i) {
    encoder.encode(arguments.left_boxes[i], problem.left[i], problem.depth);
    encoder.encode(arguments.right_boxes[i], problem.right[i],
                   kTransposed ? problem.columns : problem.depth,
                   kTransposed ? problem.depth : problem.columns, kBits);
    encoder.encode(arguments.sum_boxes[i], problem.sums[i], problem.columns);
  }
  encoder.encode(arguments.activated_boxes, problem.activated,
                 problem.columns / (arguments.is_paired ? 1 : 2));
  if (!encoder.succeeded()) return stream.refuse(kNeedsHopper);
  // MX weights are light enough without a cluster.
  const bool shares =
      kBits == kPlainBits &&
      problem.rows / problem.groups >= tuning_for(device, kMatmulTuning).min_group_rows_to_cluster;
  arguments.cluster = shares ? min(2, device.cluster_blocks) : 1;
  stream.launch(
      grouped_product<Element, kBits, kTransposed>,
      matmul_launch<kBits>(problem.stack, arguments.cluster, max_tiles(arguments.panels), device),
      arguments);
}

template <typename Element>
auto plain_launcher(bool transposed) {
  return transposed ? launch<Element, kPlainBits, true> : launch<Element, kPlainBits, false>;
}

}  // namespace

void launch_product(Stream& stream, const ProductProblem& problem, const DeviceLimits& device) {
  const auto launcher = problem.format == WeightFormat::kE2m1    ? launch<Bfloat16, 4, true>
                        : problem.format != WeightFormat::kPlain ? launch<Bfloat16, 8, true>
                        : problem.type == ElementType::kFloat16
                            ? plain_launcher<Float16>(problem.transposed)
                            : plain_launcher<Bfloat16>(problem.transposed);
  launcher(stream, problem, device);
}

}  // namespace jax_topk
