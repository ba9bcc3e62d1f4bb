// Passes over a team's share of a row that need each entry's bits, a vector at a time.
#pragma once

#include "sampled/filter.cuh"

namespace jax_topk {

// Calls `visit(entries, first_position)` for whole vectors, and `visit_edge(bits, position)` else.
template <typename Bits, typename Visit, typename VisitEdge>
JAX_TOPK_DEVICE void for_each_vector(const Row<Bits>& row, Team team, Visit visit,
                                     VisitEdge visit_edge) {
  TileReader<Bits> reader(row, team.block, team.blocks);
  if (team.is_leader()) row.for_each_edge(visit_edge);
  reader.for_each([&](const Tile<Bits>& tile) {
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth) {
      const uint32_t vector = tile.vector(depth);
      if (row.has_vector(vector)) visit(tile.entries[depth], vector * row.kVectorLength);
    }
  });
}

// Writes `make(bits, position)` for each entry of the row's window, into an array like the operand.
template <typename Out, typename Bits, typename Make>
JAX_TOPK_DEVICE void rewrite(const Row<Bits>& row, Team team, Out* result, Make make) {
  constexpr int kLength = Vector<Bits>::kLength;
  struct alignas(lesser<size_t>(kVectorBytes, kLength * sizeof(Out))) Run {
    Out entries[kLength];
  };
  Out* origin = result + row.number * row.problem.n + row.index_of_origin;
  const bool is_aligned = reinterpret_cast<uintptr_t>(origin) % alignof(Run) == 0;
  const auto write_vector = [&](const Vector<Bits>& entries, uint32_t first) {
    Run run;
#pragma unroll
    for (int place = 0; place < kLength; ++place)
      run.entries[place] = make(entries[place], first + place);
    if (is_aligned) {
      *reinterpret_cast<Run*>(origin + first) = run;
    } else {
#pragma unroll
      for (int place = 0; place < kLength; ++place) origin[first + place] = run.entries[place];
    }
  };
  for_each_vector(row, team, write_vector, [&](uint32_t bits, uint32_t position) {
    origin[position] = make(bits, position);
  });
}

}  // namespace jax_topk
