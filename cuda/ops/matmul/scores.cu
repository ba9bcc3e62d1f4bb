// A search's scores. A tile's panels are queries, and its rows keys, so that a thread has adjacent
// keys. It sums over the depth in order, and so gives the bits that the Triton kernels give.
#include <algorithm>

#include "ops/matmul/score_epilogue.cuh"

namespace jax_topk {
namespace {

// The consumers share a tile of four panels. Each takes the whole of a smaller one, and they take
// turns, so that one stores while the other multiplies. With three panels, a fifth stage is worth
// more than a second box.
template <int kTilePanels>
using ScoreStorage =
    MatmulStorage<kPlainBits, kTileKeys, kTilePanels, kPanel, kTilePanels == 3 ? 1 : 2>;
template <int kTilePanels>
using ScoreRing = Ring<kPlainBits, ScoreStorage<kTilePanels>>;

// The blocks of a cluster take the same queries.
JAX_TOPK_DEVICE Tile tile_at(const ScoreArguments& problem, uint32_t index) {
  const uint32_t band = kBandTiles * kTileKeys / problem.tile_queries;
  const uint32_t across = problem.key_tiles / problem.cluster, each = problem.query_tiles * across;
  const uint32_t entry = index / problem.cluster / each, own = index / problem.cluster % each;
  const uint32_t top = own / (band * across) * band, within = own - top * across;
  const uint32_t height = min(problem.query_tiles - top, band);
  const int32_t key = (within / height * problem.cluster + index % problem.cluster) * kTileKeys;
  return {{int32_t(entry), key, min(problem.chunk_keys - key, kTileKeys)},
          kTileKeys,
          0,
          int32_t(top + within % height) * problem.tile_queries,
          problem.steps};
}

template <int kTilePanels>
JAX_TOPK_DEVICE void produce(const ScoreArguments& problem, ScoreRing<kTilePanels>& ring) {
  const auto &queries = problem.query_boxes, &keys = problem.key_boxes;
  const int32_t first_query = first_of_chunk(problem.first_query);
  const int32_t first_key = first_of_chunk(problem.first_key);
  for (uint32_t index = blockIdx.x; index < problem.tiles; index += gridDim.x) {
    const Tile tile = tile_at(problem, index);
    const int panels = ring.loaded_panels(
        ceil_div(problem.chunk_queries - tile.first_column, kPanel), kTilePanels);
    const auto load_boxes = [&](int32_t step) {
      const int32_t entry = tile.rows.entry, depth = step * kPanel;
      const int32_t query = first_query + tile.first_column, key = first_key + tile.rows.first;
      ring.filled().arrive_expecting(panels * sizeof(ring.stage().right[0]) +
                                     sizeof(ring.stage().left));
#pragma unroll
      for (int p = 0; p < kTilePanels && p < panels; ++p) {
        ring.load_right(p, queries.map, queries.corner(entry, 0, query + p * kPanel, depth));
      }
      load_box(ring.left(), keys.map, keys.corner(entry, 0, key, depth), ring.filled());
    };
    ring.fill(tile, load_boxes, [](int32_t) {});
  }
}

template <typename Element>
JAX_TOPK_DEVICE void consume_half(const ScoreArguments& problem, const Tile& tile,
                                  ScoreRing<kPanels>& ring, TileWriter& writer) {
  const OwnBias bias(problem, tile.rows);  // Loaded ahead of the products, which hide that.
  OwnSums sums = {};
  multiply_steps<Element, kTileKeys, false, false>(ring, tile.steps, sums);
  const int32_t first_query = tile.first_column + ring.first_panel() * kPanel;
  write_panels(problem, tile.rows, first_query, sums, bias, writer);
}

// A consumer must wait for its turn even to look at a stage, which may be laps behind until then.
template <typename Element, int kTilePanels>
JAX_TOPK_DEVICE void consume_by_turns(const ScoreArguments& problem, ScoreRing<kTilePanels>& ring,
                                      TileWriter& writer) {
  const uint32_t own = ring.consumer(), tiles = problem.tiles;
  ring.skip(own * problem.steps);
  for (uint32_t index = blockIdx.x + own * gridDim.x; index < tiles; index += 2 * gridDim.x) {
    Sums sums[kTilePanels] = {};
    if (index >= gridDim.x) wait_for_warpgroup(kTurnBarriers + own);
    multiply_steps<Element, kTileKeys, false, false>(ring, problem.steps, sums, [&] {
      if (index + gridDim.x < tiles) let_warpgroup_go(kTurnBarriers + 1 - own);
    });
    ring.skip(problem.steps);
    const Tile tile = tile_at(problem, index);
    write_panels(problem, tile.rows, tile.first_column, sums, OwnBias(problem, tile.rows), writer);
  }
}

template <typename Element, int kTilePanels>
__global__ void __launch_bounds__(kMatmulThreads, 1)
    score_keys(const __grid_constant__ ScoreArguments problem) {
  ScoreRing<kTilePanels> ring(problem.cluster, false);
  TileWriter writer(ring);
  if (threadIdx.x == 0) prefetch_map(problem.query_boxes.map), prefetch_map(problem.key_boxes.map);
  if (threadIdx.x == 32 && problem.scores.data) prefetch_map(problem.score_boxes.map);
  const auto load = [&]() JAX_TOPK_INLINED { produce<kTilePanels>(problem, ring); };
  if constexpr (kTilePanels == kPanels) {
    ring.run(load, [&](const Tile& tile)
                       JAX_TOPK_INLINED { consume_half<Element>(problem, tile, ring, writer); });
  } else {
    ring.template run<true>(load, [&]() JAX_TOPK_INLINED {
      consume_by_turns<Element, kTilePanels>(problem, ring, writer);
    });
  }
}

int64_t count_tiles(const ScoreArguments& problem, int panels) {
  const int32_t down = ceil_div(problem.chunk_queries, panels * kPanel);
  return int64_t{problem.stack} * down * problem.key_tiles;
}

template <int kTilePanels>
void launch(Stream& stream, ScoreArguments problem, const DeviceLimits& device) {
  problem.tile_queries = kTilePanels * kPanel;
  problem.query_tiles = ceil_div(problem.chunk_queries, problem.tile_queries);
  problem.tiles = count_tiles(problem, kTilePanels);
  const int64_t clusters = problem.tiles / problem.cluster;
  stream.launch(
      problem.type == ElementType::kFloat32   ? score_keys<TensorFloat32, kTilePanels>
      : problem.type == ElementType::kFloat16 ? score_keys<Float16, kTilePanels>
                                              : score_keys<Bfloat16, kTilePanels>,
      matmul_launch<kPlainBits, ScoreStorage<kTilePanels>>(1, problem.cluster, clusters, device),
      problem);
}

}  // namespace

void launch_scores(Stream& stream, const ScoreProblem& problem, const DeviceLimits& device) {
  ScoreArguments arguments{problem};
  const int64_t columns = int64_t{problem.depth} * bytes_of(problem.type) / 2;
  const GroupedRows one_group{problem.stack, 1};
  BoxEncoder encoder(one_group);
  encoder.encode(arguments.query_boxes, problem.queries, problem.all_queries, columns, kPlainBits);
  encoder.encode(arguments.key_boxes, problem.keys, problem.all_keys, columns, kPlainBits,
                 kTileKeys);
  encoder.encode(arguments.score_boxes, problem.scores, problem.chunk_queries,
                 2 * int64_t{problem.stored_columns}, kPlainBits);
  if (!encoder.succeeded()) return stream.refuse(kNeedsHopper);
  const MatmulTuning tuned = tuning_for(device, kMatmulTuning);
  const int32_t key_tiles = ceil_div(problem.chunk_keys, kTileKeys);
  const bool shares = key_tiles % 2 == 0 || key_tiles >= tuned.min_odd_tiles_to_cluster;
  arguments.cluster = shares ? min(2, device.cluster_blocks) : 1;
  arguments.key_tiles = round_up(key_tiles, arguments.cluster);
  arguments.steps = ceil_div<int64_t>(columns, kPanel);
  const int64_t scores = int64_t{problem.stack} * problem.chunk_queries * problem.stored_columns;
  arguments.streams_scores = scores * int64_t{sizeof(float)} > tuned.max_cached_score_bytes;
  const auto time = [&](int panels) {
    const auto [step, ending, storing] = tuned.score_tiles[panels - 2];
    return ceil_div<int64_t>(count_tiles(arguments, panels), device.multiprocessors) *
           (int64_t{arguments.steps} * step + ending + (problem.scores.data ? storing : 0));
  };
  const auto best = std::min({2, 3, 4}, [&](int a, int b) { return time(a) < time(b); });
  (best == 2 ? launch<2> : best == 3 ? launch<3> : launch<4>)(stream, arguments, device);
}

}  // namespace jax_topk
