// A search's scores. A tile's panels are queries, and its rows keys, so that a thread has adjacent
// keys. It sums over the depth in order, and so gives the bits that the Triton kernels give.
#include "ops/matmul/score_epilogue.cuh"

namespace jax_topk {
namespace {

// Each consumer has `kOwn` panels.
template <int kOwn>
using ScoreStorage = MatmulStorage<kPlainBits, kTileKeys, kConsumers * kOwn, kPanel>;
template <int kOwn>
using ScoreRing = Ring<kPlainBits, ScoreStorage<kOwn>>;

JAX_TOPK_DEVICE int32_t first_of_chunk(const int32_t* first) { return first ? __ldg(first) : 0; }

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

template <int kOwn>
JAX_TOPK_DEVICE void produce(const ScoreArguments& problem, ScoreRing<kOwn>& ring) {
  const auto &queries = problem.query_boxes, &keys = problem.key_boxes;
  const int32_t first_query = first_of_chunk(problem.first_query);
  const int32_t first_key = first_of_chunk(problem.first_key);
  const uint32_t tiles = problem.stack * problem.query_tiles * problem.key_tiles;
  for (uint32_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const Tile tile = tile_at(problem, index);
    const int panels = ring.loaded_panels(
        ceil_div(problem.chunk_queries - tile.first_column, kPanel), kConsumers * kOwn);
    const auto load_boxes = [&](int32_t step) {
      const int32_t entry = tile.rows.entry, depth = step * kPanel;
      const int32_t query = first_query + tile.first_column, key = first_key + tile.rows.first;
      ring.filled().arrive_expecting(panels * sizeof(ring.stage().right[0]) +
                                     sizeof(ring.stage().left));
#pragma unroll
      for (int p = 0; p < kConsumers * kOwn && p < panels; ++p) {
        ring.load_right(p, queries.map, queries.corner(entry, 0, query + p * kPanel, depth));
      }
      for (int row = 0; row < kTileKeys; row += kPanel) {
        load_box(ring.left() + row * kBoxBytes, keys.map, keys.corner(entry, 0, key + row, depth),
                 ring.filled());
      }
    };
    ring.fill(tile, load_boxes, [](int32_t) {});
  }
}

template <typename Element, int kOwn>
JAX_TOPK_DEVICE void consume(const ScoreArguments& problem, const Tile& tile, ScoreRing<kOwn>& ring,
                             TileWriter& writer) {
  const RowRange keys = tile.rows;
  float bias[kOwnKeys] = {};  // Loaded ahead of the products, which hide that.
  if (problem.bias.data) {
    const float* own = problem.bias.at<float>(keys.entry) + first_of_chunk(problem.first_key);
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      if (key_in_tile(i) < keys.count) bias[i] = __ldg(own + keys.first + key_in_tile(i));
    }
  }
  Sums sums[kOwn] = {};
  multiply_steps<Element, kTileKeys, false, false>(ring, tile.steps, sums);
  if (keys.count <= 0) return;
#pragma unroll
  for (int p = 0; p < kOwn; ++p) {
    // A sum is -0 only if both its terms are.
#pragma unroll
    for (int i = 0; i < 2 * kOwnKeys; ++i) sums[p][i] += bias[own_key_of(i)] + 0.f;
    if (keys.count < kTileKeys) {
#pragma unroll
      for (int i = 0; i < 2 * kOwnKeys; ++i) {
        if (key_in_tile(own_key_of(i)) >= keys.count) sums[p][i] = -INFINITY;
      }
    }
    const int32_t first_query = tile.first_column + (ring.first_panel(kOwn) + p) * kPanel;
    if (problem.scores.data) write_scores(problem, keys, first_query, sums[p], writer);
    if (problem.group == 8) write_maxima<8>(problem, keys, first_query, sums[p]);
    if (problem.group == 16) write_maxima<16>(problem, keys, first_query, sums[p]);
    if (problem.group == 32) write_maxima<32>(problem, keys, first_query, sums[p]);
  }
}

template <typename Element, int kOwn>
__global__ void __launch_bounds__(kMatmulThreads, 1)
    score_keys(const __grid_constant__ ScoreArguments problem) {
  ScoreRing<kOwn> ring(problem.cluster, false);
  TileWriter writer(ring);
  if (threadIdx.x == 0) prefetch_map(problem.query_boxes.map), prefetch_map(problem.key_boxes.map);
  if (threadIdx.x == 32 && problem.scores.data) prefetch_map(problem.score_boxes.map);
  ring.run([&]() JAX_TOPK_INLINED { produce<kOwn>(problem, ring); },
           [&](const Tile& tile)
               JAX_TOPK_INLINED { consume<Element, kOwn>(problem, tile, ring, writer); });
}

int64_t count_tiles(const ScoreArguments& problem, int32_t tile_queries) {
  return int64_t{problem.stack} * ceil_div(problem.chunk_queries, tile_queries) * problem.key_tiles;
}

template <int kOwn>
void launch(Stream& stream, ScoreArguments problem, const DeviceLimits& device) {
  problem.tile_queries = kConsumers * kOwn * kPanel;
  problem.query_tiles = ceil_div(problem.chunk_queries, problem.tile_queries);
  const int64_t clusters = count_tiles(problem, problem.tile_queries) / problem.cluster;
  stream.launch(problem.type == ElementType::kFloat32   ? score_keys<TensorFloat32, kOwn>
                : problem.type == ElementType::kFloat16 ? score_keys<Float16, kOwn>
                                                        : score_keys<Bfloat16, kOwn>,
                matmul_launch<kPlainBits, ScoreStorage<kOwn>>(1, problem.cluster, clusters, device),
                problem);
}

}  // namespace

void launch_scores(Stream& stream, const ScoreProblem& problem, const DeviceLimits& device) {
  ScoreArguments arguments{problem};
  const int64_t columns = int64_t{problem.depth} * bytes_of(problem.type) / 2;
  const GroupedRows one_group{problem.stack, 1};
  BoxEncoder encoder(one_group);
  encoder.encode(arguments.query_boxes, problem.queries, problem.all_queries, columns, kPlainBits);
  encoder.encode(arguments.key_boxes, problem.keys, problem.all_keys, columns, kPlainBits);
  encoder.encode(arguments.score_boxes, problem.scores, problem.chunk_queries,
                 2 * int64_t{problem.stored_columns}, kPlainBits);
  if (!encoder.succeeded()) return stream.refuse(kNeedsHopper);
  const MatmulTuning tuned = tuning_for(device, kMatmulTuning);
  const int32_t key_tiles = ceil_div(problem.chunk_keys, kTileKeys);
  const bool shares = key_tiles % 2 == 0 || key_tiles >= tuned.min_odd_tiles_to_cluster;
  arguments.cluster = shares ? min(2, device.cluster_blocks) : 1;
  arguments.key_tiles = round_up(key_tiles, arguments.cluster);
  arguments.steps = ceil_div<int64_t>(columns, kPanel);
  const auto waves = [&](int32_t tile_queries) {
    return ceil_div<int64_t>(count_tiles(arguments, tile_queries), device.multiprocessors);
  };
  const bool takes_halves = waves(kTileColumns / 2) * tuned.half_tile_cost < waves(kTileColumns);
  (takes_halves ? launch<1> : launch<kOwnPanels>)(stream, arguments, device);
}

}  // namespace jax_topk
