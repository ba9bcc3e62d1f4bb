// top_k_mask: finds each row's last winner, and compares every entry with it.
#include "cut/pool.cuh"
#include "cut/rewrite.cuh"
#include "top_k.h"

namespace jax_topk {
namespace {

JAX_TOPK_DEVICE void clear_bytes(uint8_t* bytes, uint32_t count, Team team) {
  const uint32_t head = lesser<uint32_t>(count, -reinterpret_cast<uintptr_t>(bytes) % kVectorBytes);
  const uint32_t vectors = (count - head) / kVectorBytes, tail = head + vectors * kVectorBytes;
  const uint32_t thread = team.block * blockDim.x + threadIdx.x;
  if (thread < head) bytes[thread] = 0;
  if (thread < count - tail) bytes[tail + thread] = 0;
#pragma unroll 1
  for (uint32_t i = thread; i < vectors; i += team.blocks * blockDim.x) {
    reinterpret_cast<uint4*>(bytes + head)[i] = uint4{};
  }
}

template <typename Bits>
JAX_TOPK_DEVICE Word find_last_winner(const Row<Bits>& row, Team team, const CutPlan& plan) {
  Tally tally(team);
  Pool<Bits> pool(row, team, {0, kWorstWord});
  const Bracket all = pool.fill(row.winners, plan, tally);
  return tally.cut(pool, ByCount{}, all, row.winners);
}

template <typename Bits>
__global__ void __launch_bounds__(1024)
    top_k_mask(const __grid_constant__ MaskProblem problem, const __grid_constant__ CutPlan plan) {
  const Team team = Team::of_block(plan.cluster_blocks);
  Row<Bits> row(problem.input, team.row());
  row.winners = clamped<int32_t>(problem.ks[row.number], 0, row.length());
  const uint32_t n = problem.input.n, begin = row.index_of_origin + row.first,
                 end = begin + row.length();
  uint8_t* mask = problem.mask + row.number * n;
  if (row.winners == 0) return clear_bytes(mask, n, team);
  if (row.length() < n) clear_bytes(mask, begin, team), clear_bytes(mask + end, n - end, team);

  const Word last = row.winners < row.length() ? find_last_winner(row, team, plan) : kWorstWord;
  team.start_leaving();
  rewrite(row, team, problem.mask,
          [&](uint32_t bits, uint32_t position) { return row.word(bits, position) <= last; });
  team.finish_leaving();
}

}  // namespace

void launch_top_k_mask(Stream& stream, const MaskProblem& problem, const CutPlan& plan) {
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    stream.launch(top_k_mask<decltype(bits)>, cut_launch(problem.input, plan), problem, plan);
  });
}

}  // namespace jax_topk
