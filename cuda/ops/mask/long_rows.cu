// top_k_mask: finds each row's last winner, and marks the entries up to it.
#include "ops/logits/mass.cuh"
#include "select/write_kept.cuh"

namespace jax_topk {
namespace {

template <typename Bits>
__global__ void __launch_bounds__(1024)
    top_k_mask(const __grid_constant__ MaskProblem problem, const __grid_constant__ CutPlan plan) {
  const Team team = Team::of_block(plan.cluster_blocks);
  Row<Bits> row(problem.input, team.row());
  row.winners = clamped<int32_t>(problem.ks[row.number], 0, row.length());
  const uint32_t n = problem.input.n, begin = row.index_of_origin + row.first,
                 end = begin + row.length();
  uint8_t* mask = problem.mask + row.number * n;
  if (row.winners == 0) return fill<uint8_t>(mask, n, false, team);
  if (row.length() < n) {
    fill<uint8_t>(mask, begin, false, team);
    fill<uint8_t>(mask + end, n - end, false, team);
  }
  if (row.winners == row.length()) return fill<uint8_t>(mask + begin, row.length(), true, team);

  Tally tally(team);
  Pool<Bits> pool(row, team, {0, kWorstWord});
  const Bracket all = pool.fill(row.winners, plan, tally);
  pool.gather_if_short(plan, tally);
  const Word last = tally.cut(pool, ByCount{}, all, row.winners);
  write_kept<uint8_t>(
      row, team, pool, problem.mask, false, [&](Word word) { return word <= last; },
      [](Word) { return uint8_t{1}; });
}

}  // namespace

void launch_top_k_mask(Stream& stream, const MaskProblem& problem, const DeviceLimits& device) {
  if (problem.input.n <= kShortMaskMostN) return launch_short_mask(stream, problem, device);
  const CutPlan plan = plan_cut(problem.input, device, false);
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    stream.launch(top_k_mask<decltype(bits)>, cut_launch(problem.input, plan), problem, plan);
  });
}

}  // namespace jax_topk
