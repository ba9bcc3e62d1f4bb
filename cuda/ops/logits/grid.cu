// filter_logits of a few giant rows, on the whole GPU. Each round of radix select is a launch.
// Its blocks all work out the same next step from the round before, so none waits for another.
#include "ops/logits/survivors.cuh"
#include "select/write_kept.cuh"

namespace jax_topk {
namespace {

constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kThreads = kMaxBlockThreads;
constexpr int kMaxRoundsOfACut = (64 + kDigitBits - 1) / kDigitBits, kMaxCuts = 2;

// The search for the last item that top-k keeps, and then for the last that top-p does.
struct alignas(kVectorBytes) Progress {
  enum class Cut : int32_t { kNone, kTopK, kTopP };

  KeyIndex best, last;  // Of the drawable items that earlier cuts have left.
  KeyIndex first_bin;   // Where this round's bins start.
  Mass missing;         // From there to the threshold. 0 until the total is known.
  int32_t shift;        // Of a bin's width.
  Cut cut;
};

using Bins = Pack<Mass, kBins / kThreads>;  // A thread's.

struct Round {
  Progress progress;
  Bins weights[kThreads];
};

struct Workspace {
  KeyIndex bests[kThreads];  // For each block.
  Round rounds[kMaxCuts * kMaxRoundsOfACut];
};
static_assert(sizeof(Workspace) <= kGridFilterWorkspaceBytes);

struct GridStorage {
  Bins weights[kThreads];
  WarpResults of_warps;
  Progress next;
};

template <typename Bits>
class GridRow {
  using Cut = Progress::Cut;

 public:
  const Row<Bits> row;
  const Request request;
  Workspace& workspace;

  JAX_TOPK_DEVICE explicit GridRow(const LogitsProblem& problem)
      : row(problem.input, blockIdx.y),
        request(request_of(problem, blockIdx.y)),
        workspace(*reinterpret_cast<Workspace*>(problem.input.workspace +
                                                blockIdx.y * kGridFilterWorkspaceBytes)),
        problem_(problem) {}

  JAX_TOPK_DEVICE Survivors<Bits> survivors(const Progress& progress) const {
    uint32_t most = 0;
    Survivors<Bits> kept = survivors_from<Bits>(problem_, request, progress.best, most);
    kept.range.last = progress.last;
    return kept;
  }

  // The whole block calls it. If a cut is left to find, it has passed a barrier.
  JAX_TOPK_DEVICE Progress before_round(int round) const {
    return round == 0 ? start() : advance(workspace.rounds[round - 1]);
  }

 private:
  JAX_TOPK_DEVICE static Progress begin(Cut cut, KeyIndex best, KeyIndex last) {
    return {best, last, 0, 0, 32 + 8 * int{sizeof(Bits)} - kDigitBits, cut};
  }
  JAX_TOPK_DEVICE Cut after_top_k() const { return request.top_p < 1 ? Cut::kTopP : Cut::kNone; }

  JAX_TOPK_DEVICE Progress start() const {
    const KeyIndex own = threadIdx.x < gridDim.x ? workspace.bests[threadIdx.x] : kWorstItem;
    const KeyIndex best = cluster_best({0, 1}, own, shared<GridStorage>().of_warps);
    uint32_t most = max_survivors(request, row.length());
    const KeyIndex last = survivors_from<Bits>(problem_, request, best, most).range.last;
    if (most == 1) return begin(Cut::kNone, best, min(best, last));
    return begin(most < row.length() ? Cut::kTopK : after_top_k(), best, last);
  }

  JAX_TOPK_DEVICE Progress advance(const Round& round) const {
    const Bins own = round.weights[threadIdx.x];
    Progress progress = round.progress;
    if (progress.cut == Cut::kNone) return progress;
    GridStorage& storage = shared<GridStorage>();
    Mass sum = 0;
#pragma unroll
    for (const Mass weight : own.elements) sum += weight;
    auto [before, total] = block_prefix_sum(sum, storage.of_warps);
    if (progress.missing == 0) {
      progress.missing = progress.cut == Cut::kTopK ? min<Mass>(request.top_k, total)
                                                    : nucleus(request.top_p, total);
    }
    uint32_t bin = threadIdx.x * (kBins / kThreads), reached = kBins;
    Mass missing = 0, inside = 0;
#pragma unroll
    for (const Mass weight : own.elements) {
      if (before < progress.missing)
        reached = bin, missing = progress.missing - before, inside = weight;
      before += weight, ++bin;
    }
    if (reached < kBins && missing <= inside)
      storage.next = into_bin(progress, reached, missing, inside);
    __syncthreads();
    return storage.next;
  }

  // The threshold lies `missing` into a bin that weighs `inside`.
  JAX_TOPK_DEVICE Progress into_bin(Progress progress, uint32_t bin, Mass missing,
                                    Mass inside) const {
    const KeyIndex first = progress.first_bin + (KeyIndex{bin} << progress.shift);
    const KeyIndex last = min(first + ((KeyIndex{1} << progress.shift) - 1), progress.last);
    const Mass lightest =
        progress.cut == Cut::kTopK ? 1 : survivors(progress).by_mass.at_least(last);
    if (inside < missing + lightest || progress.shift <= row.spread)
      return begin(progress.cut == Cut::kTopK ? after_top_k() : Cut::kNone, progress.best, last);
    return {progress.best, last, first, missing, max(progress.shift - kDigitBits, 0), progress.cut};
  }

  const LogitsProblem& problem_;
};

template <typename Bits>
__global__ void __launch_bounds__(kThreads)
    find_bests(const __grid_constant__ LogitsProblem problem, int rounds) {
  const GridRow<Bits> grid(problem);
  for (int round = blockIdx.x; round < rounds; round += gridDim.x)
    grid.workspace.rounds[round].weights[threadIdx.x] = Bins{};
  const ItemRange drawable = drawable_items<Bits>(problem.input.codec);
  KeyIndex best = kWorstItem;
  grid.row.for_each([&](KeyIndex item) { best = drawable.holds(item) ? min(best, item) : best; },
                    blockIdx.x, gridDim.x);
  best = cluster_best({0, 1}, best, shared<GridStorage>().of_warps);
  if (threadIdx.x == 0) grid.workspace.bests[blockIdx.x] = best;
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads)
    weigh_bins(const __grid_constant__ LogitsProblem problem, int round) {
  const GridRow<Bits> grid(problem);
  Bins* weights = shared<GridStorage>().weights;
  weights[threadIdx.x] = Bins{};
  const Progress progress = grid.before_round(round);
  Round& totals = grid.workspace.rounds[round];
  if (blockIdx.x == 0 && threadIdx.x == 0) totals.progress = progress;
  if (progress.cut == Progress::Cut::kNone) return;

  const ByMass<Bits> by_mass = grid.survivors(progress).by_mass;
  const ItemRange range{max(progress.first_bin, progress.best), progress.last};
  // A thread adds up a run of items in one bin first, or else ties would all wait for one address.
  uint32_t bin = 0;
  Mass run = 0;
  Mass* bins = reinterpret_cast<Mass*>(weights);
  const auto weigh = [&](KeyIndex item) {
    if (!range.holds(item)) return;
    const uint32_t own = (item - progress.first_bin) >> progress.shift;
    if (own != bin && run) shared_atomic_add(bins + bin, run), run = 0;
    bin = own, run += progress.cut == Progress::Cut::kTopK ? 1 : by_mass.weight(item);
  };
  grid.row.for_each(weigh, blockIdx.x, gridDim.x);
  if (run) shared_atomic_add(bins + bin, run);
  __syncthreads();
  auto* sums = reinterpret_cast<unsigned long long*>(totals.weights);
#pragma unroll
  for (uint32_t i = threadIdx.x; i < kBins; i += kThreads)
    if (bins[i]) atomicAdd(sums + i, bins[i]);
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads)
    write_survivors(const __grid_constant__ LogitsProblem problem, int rounds) {
  const GridRow<Bits> grid(problem);
  const Survivors<Bits> kept = grid.survivors(grid.before_round(rounds));
  rewrite(grid.row, blockIdx.x, gridDim.x, problem.filtered, [&](uint32_t bits, uint32_t at) {
    const KeyIndex item = grid.row.item(bits, at);
    return divided_if(kept.holds(item), kept.by_mass.logit(item), kept.divisor);
  });
}

}  // namespace

void launch_grid_filter(Stream& stream, const LogitsProblem& problem, bool has_both_cuts,
                        const DeviceLimits& device) {
  const TopKProblem& input = problem.input;
  const int64_t most = min<int64_t>(ceil_div<int64_t>(input.row_bytes(), kThreads * kVectorBytes),
                                    device.multiprocessors / input.rows);
  const LaunchShape shape{{clamp<unsigned>(most, 1, kThreads), static_cast<unsigned>(input.rows)},
                          kThreads,
                          sizeof(GridStorage)};
  // A row's positions start up to a vector early.
  const int position_bits = 64 - __builtin_clzll(input.n + int64_t{kVectorBytes});
  const int rounds =
      (1 + has_both_cuts) * ceil_div(8 * input.element_bytes + position_bits, kDigitBits);
  with_element_bits(input.element_bytes, [&](auto bits) {
    using Bits = decltype(bits);
    stream.launch(find_bests<Bits>, shape, problem, rounds);
    for (int round = 0; round < rounds; ++round)
      stream.launch(weigh_bins<Bits>, shape, problem, round);
    stream.launch(write_survivors<Bits>, shape, problem, rounds);
  });
}

}  // namespace jax_topk
