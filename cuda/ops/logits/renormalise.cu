// Corrects log_probs for the rows that have a filter. It finds the survivors as a draw does, so a
// token that was drawn is never dropped here.
#include "ops/logits/log_probs.cuh"

namespace jax_topk {
namespace {

template <typename Bits>
__global__ void __launch_bounds__(kMaxBlockThreads)
    renormalise(const __grid_constant__ LogProbsProblem problem,
                const __grid_constant__ CandidatesPlan plan) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  Row<Bits> row(problem.input, cluster.row());
  const Request request = request_of(problem, row.number);
  const auto bits_at = [&](uint32_t token) { return __ldg(row.origin + row.first + token); };
  const int32_t* top_tokens = problem.top_tokens + row.number * problem.num_top;
  const float best = to_float<Bits>(bits_at(top_tokens[0]), problem.type);
  const bool has_filter =
      max_survivors(request, row.length()) < row.length() || request.top_p < 1 || request.min_p > 0;
  if (!has_filter || keeps_only_best(request, best)) return;

  row.winners = candidates_wanted(request, row.length(), plan);
  SummaryStorage& storage = shared<LogitsStorage>().unranked[0];
  clear(&storage);
  Candidates<Bits, Mass> candidates(row, cluster, drawable_items<Bits>(problem.input.codec), plan);
  const Survivors<Bits> kept = find_survivors<false>(problem, row, cluster, request, candidates);
  Summary own;
  candidates.for_each(
      [&](KeyIndex item) { own.weight += kept.holds(item) ? kept.by_mass.weight(item) : 0; });
  const LogProbOf log_prob_of{
      best, request.temperature,
      kept.by_mass.in_bests(summarize(candidates.scope(), own, storage).weight)};
  cluster.sync();  // No block may leave while another reads it, or reads the first of the top.
  if (!cluster.is_leader()) return;

  const auto log_prob = [&](uint32_t token) {
    if (token >= row.length()) return -INFINITY;
    const KeyIndex item = row.item(bits_at(token), row.first + token);
    return kept.holds(item) ? log_prob_of(kept.by_mass.logit(item)) : -INFINITY;
  };
  for (uint32_t place = threadIdx.x; place < problem.num_top; place += blockDim.x)
    write_top(problem, row.number, place, log_prob(top_tokens[place]), top_tokens[place]);
  if (threadIdx.x == 0)
    problem.chosen[row.number] = log_prob(problem.word(Word::kToken, row.number));
}

}  // namespace

void launch_renormalising(Stream& stream, LogProbsProblem problem, const DeviceLimits& device) {
  const CandidatesPlan plan = plan_survivors(problem.input, device);
  problem.input.sample_seed = stream.sample_seed();
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    stream.launch(renormalise<decltype(bits)>, plan.launch(problem.input.rows), problem, plan);
  });
}

}  // namespace jax_topk
