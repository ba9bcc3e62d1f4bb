// Corrects log_probs for the rows that have a large top-k, or top-p without one. It finds the same
// survivors as a draw, so a token that was drawn is never dropped here.
#include "ops/logits/log_probs.cuh"
#include "ops/logits/nucleus.cuh"

namespace jax_topk {
namespace {

struct RenormalisingStorage : LogitsStorage {
  NucleusStorage nucleus;
  SummaryStorage kept;
};

// These two set `kept`'s range, and return its mass.
template <typename Bits>
JAX_TOPK_DEVICE Mass weigh_candidates(const LogitsProblem& problem, const CandidatesPlan& plan,
                                      Row<Bits> row, Cluster cluster, const Request& request,
                                      Survivors<Bits>& kept) {
  row.winners = candidates_wanted(request, row.length(), plan);
  Candidates<Bits, Mass> candidates(row, cluster, drawable_items<Bits>(problem.input.codec), plan);
  kept.range = find_survivors<false>(problem, row, cluster, request, candidates).range;
  Summary own;
  candidates.for_each(
      [&](KeyIndex item) { own.weight += kept.holds(item) ? kept.by_mass.weight(item) : 0; });
  return summarize(candidates.scope(), own, shared<RenormalisingStorage>().kept).weight;
}

// With top-p and no top-k. `total` is the row's mass, as a multiple of the best entry's.
template <typename Bits>
JAX_TOPK_DEVICE Mass weigh_row(const CandidatesPlan& plan, const Row<Bits>& row, Cluster cluster,
                               float top_p, float total, Survivors<Bits>& kept) {
  auto& storage = shared<RenormalisingStorage>();
  clear(&storage.candidates.select.histograms);
  clear(&storage.candidates.bands);
  clear(&storage.nucleus);
  __syncthreads();
  Nucleus nucleus(row, cluster, kept.by_mass, plan, storage.nucleus);
  const Mass mass = nucleus.find(top_p, total, kept.range.last);
  if (kept.meets_min_p(kept.range.last)) return mass;
  Summary own;
  for_each_entry(row, cluster, [&](uint32_t bits, uint32_t) {
    const float logit = kept.by_mass.logit_of_bits(bits);
    if (!(logit < kept.least)) own.weight += kept.by_mass.mass(logit);
  });
  return summarize(cluster, own, storage.kept).weight;
}

template <typename Bits>
__global__ void __launch_bounds__(kMaxBlockThreads)
    renormalise(const __grid_constant__ LogProbsProblem problem,
                const __grid_constant__ CandidatesPlan plan) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem.input, cluster.row());
  const Request request = request_of(problem, row.number);
  const auto item_of = [&](uint32_t token) {
    return row.item(__ldg(row.origin + row.first + token), row.first + token);
  };
  const int32_t* top_tokens = problem.top_tokens + row.number * problem.num_top;
  const float total = expf(-problem.top[row.number * problem.num_top]);
  uint32_t most = max_survivors(request, row.length());
  if (most <= kMaxTop || (most == row.length() && !(request.top_p < 1))) return;
  const KeyIndex first = item_of(top_tokens[0]);
  Survivors<Bits> kept = survivors_from<Bits>(problem, request, first, most);
  const float best = kept.by_mass.logit(first);
  if (keeps_only_best(request, best)) return;

  clear(&shared<RenormalisingStorage>().kept);
  const Mass mass = most < row.length()
                        ? weigh_candidates(problem, plan, row, cluster, request, kept)
                        : weigh_row(plan, row, cluster, request.top_p, total, kept);
  const LogProbOf log_prob_of{best, request.temperature, kept.by_mass.in_bests(mass)};
  cluster.sync();  // No block may leave while another reads it, or reads the first of the top.
  if (!cluster.is_leader()) return;

  const auto log_prob = [&](uint32_t token) {
    if (token >= row.length()) return -INFINITY;
    const KeyIndex item = item_of(token);
    return kept.holds(item) ? log_prob_of(kept.by_mass.logit(item)) : -INFINITY;
  };
  for (uint32_t place = threadIdx.x; place < problem.num_top; place += blockDim.x)
    write_top(problem, row.number, place, log_prob(top_tokens[place]), top_tokens[place]);
  if (threadIdx.x == 0)
    problem.chosen[row.number] = log_prob(problem.word(Word::kToken, row.number));
}

}  // namespace

void launch_renormalising(Stream& stream, LogProbsProblem problem, const DeviceLimits& device) {
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  const CandidatesPlan plan = plan_candidates<RenormalisingStorage>(
      problem.input, device, tuning, ceil_div(problem.input.n, tuning.max_entries_for_a_band));
  problem.input.sample_seed = stream.sample_seed();
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    stream.launch(renormalise<decltype(bits)>, plan.launch(problem.input.rows), problem, plan);
  });
}

}  // namespace jax_topk
