// What a warpgroup does with a search's scores. A panel of them is 64 queries with a tile's keys.
#pragma once

#include "arch/vector.cuh"
#include "ops/matmul/tile_writer.cuh"

namespace jax_topk {

struct ScoreArguments : ScoreProblem {
  int32_t cluster, steps, tile_queries;
  uint32_t tiles, query_tiles, key_tiles;  // The keys' are a multiple of the cluster.
  bool streams_scores;
  // The copy engine moves a float32 entry as two of 16 bits.
  GroupMatrices query_boxes, key_boxes, score_boxes;
};

JAX_TOPK_DEVICE int32_t first_of_chunk(const int32_t* first) { return first ? __ldg(first) : 0; }

// Four lanes share two queries, and each has this many of their keys.
constexpr int kOwnKeys = kTileKeys / 4;

JAX_TOPK_DEVICE int own_key_of(int sum) { return sum / 4 * 2 + sum % 2; }

JAX_TOPK_DEVICE int32_t key_in_tile(int own_key) {
  return own_key / 2 * 8 + lane_id() % 4 * 2 + own_key % 2;
}

// With the quiet NaN that has no payload. Arithmetic on a GPU leaves 0x7FFFFFFF.
JAX_TOPK_DEVICE int32_t ranked_bits(float score) { return min(__float_as_int(score), 0x7FC00000); }

JAX_TOPK_DEVICE void write_scores(const ScoreArguments& problem, RowRange keys, int32_t first_query,
                                  const Sums& sums, TileWriter& writer) {
#pragma unroll
  for (int first = 0; first < kTileKeys; first += kLineScores) {
    if (first >= keys.count) break;
    const auto fill = [&](uint32_t box) {
#pragma unroll
      for (int i = 0; i < kLineScores / 2; i += 2) {
        const uint32_t row = column_in_panel() + i / 2 % 2 * 8, key = key_in_tile(own_key_of(i));
        store_pair(box + swizzled(row, key / 4) + key % 4 * sizeof(float),
                   ranked_bits(sums[first / 2 + i]), ranked_bits(sums[first / 2 + i + 1]));
      }
    };
    writer.send(fill, [&](uint32_t box) {
      const GroupMatrices& to = problem.score_boxes;
      const int4 corner = to.corner(keys.entry, 0, first_query, 2 * (keys.first + first));
      problem.streams_scores ? stream_box(to.map, corner, box) : store_box(to.map, corner, box);
    });
  }
}

template <int kGroup>
JAX_TOPK_DEVICE void write_maxima(const ScoreArguments& problem, RowRange keys, int32_t first_query,
                                  const Sums& sums) {
  constexpr int kGroups = kTileKeys / kGroup;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float best[kGroups];
#pragma unroll
    for (int run = 0; run < kTileKeys / 8; ++run) {
      const float* two = sums + 4 * run + 2 * half;
      const float own = max_keeping_nan(two[0], two[1]);
      float& maximum = best[8 * run / kGroup];
      maximum = 8 * run % kGroup ? max_keeping_nan(maximum, own) : own;
    }
    // Twice, two lanes each take half of their groups from the other.
#pragma unroll
    for (int apart = 2; apart > 0; --apart) {
      const bool takes_later = lane_id() & apart;
#pragma unroll
      for (int i = 0, count = kGroups / 4 * apart; i < count; ++i) {
        const float given = takes_later ? best[i] : best[count + i];
        best[i] = max_keeping_nan(takes_later ? best[count + i] : best[i],
                                  __shfl_xor_sync(kAllLanes, given, apart));
      }
    }
    using Own = Pack<int32_t, kGroups / 4>;
    Own own;
#pragma unroll
    for (int i = 0; i < kGroups / 4; ++i) own.elements[i] = ranked_bits(best[i]);
    const int32_t query = first_query + column_in_panel() + 8 * half;
    const int64_t row = int64_t{keys.entry} * problem.chunk_queries + query;
    Own* to = static_cast<Own*>(problem.maxima.data) +
              (row * problem.maxima_columns + keys.first / kGroup) / (kGroups / 4);
    if (query < problem.chunk_queries) to[lane_id() % 4] = own;
  }
}

struct OwnBias {
  float of_keys[kOwnKeys] = {};

  JAX_TOPK_DEVICE OwnBias(const ScoreArguments& problem, RowRange keys) {
    if (!problem.bias.data) return;
    const float* own = problem.bias.at<float>(keys.entry) + first_of_chunk(problem.first_key);
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      if (key_in_tile(i) < keys.count) of_keys[i] = __ldg(own + keys.first + key_in_tile(i));
    }
  }
};

template <int kOwn>
JAX_TOPK_DEVICE void write_panels(const ScoreArguments& problem, RowRange keys, int32_t first_query,
                                  Sums (&sums)[kOwn], const OwnBias& bias, TileWriter& writer) {
  if (keys.count <= 0) return;
#pragma unroll
  for (Sums& panel : sums) {
    // A sum is -0 only if both its terms are.
#pragma unroll
    for (int i = 0; i < 2 * kOwnKeys; ++i) panel[i] += bias.of_keys[own_key_of(i)] + 0.f;
  }
#pragma unroll
  for (Sums& panel : sums) {
    if (keys.count < kTileKeys) {
#pragma unroll
      for (int i = 0; i < 2 * kOwnKeys; ++i) {
        if (key_in_tile(own_key_of(i)) >= keys.count) panel[i] = -INFINITY;
      }
    }
    if (problem.scores.data) write_scores(problem, keys, first_query, panel, writer);
    if (problem.group == 8) write_maxima<8>(problem, keys, first_query, panel);
    if (problem.group == 16) write_maxima<16>(problem, keys, first_query, panel);
    if (problem.group == 32) write_maxima<32>(problem, keys, first_query, panel);
    first_query += kPanel;
  }
}

}  // namespace jax_topk
