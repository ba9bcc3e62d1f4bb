// log_probs with only a temperature, in one read. A warp sums a piece of the row, relative to that
// piece's best entry. The best entries lie in the pieces whose best are best, so only those are
// read again. Pieces go by index and add up in fixed point, so no launch or address can change a
// bit.
#include "ops/logits/log_probs.cuh"

namespace jax_topk {
namespace {

constexpr uint32_t kSparePieces = 3;  // Reading them costs less than a round of radix select.
constexpr uint32_t kSpareItems = 64;  // And so does comparing them with all others.
constexpr uint32_t kListCapacity = 2 * kMaxTop + kSpareItems;

struct PiecesStorage {
  SelectStorage select;
  SummaryStorage total;
  WarpResults ahead;
  uint32_t chosen_count, chosen[kMaxTop + kSparePieces];  // Their first indices.
  KeyIndex listed[kListCapacity];
};

struct PiecesPlan : ClusterPlan {
  uint32_t count;
  SharedArray<KeyIndex> pieces;  // The best entry's key, above the bits of the sum.
};

template <typename Bits>
class PiecedRow {
 public:
  static constexpr uint32_t kLength = Vector<Bits>::kLength, kPieceLength = kTileVectors * kLength;

  JAX_TOPK_DEVICE PiecedRow(const LogitsProblem& problem, int64_t row)
      : problem_(problem), entries_(problem.input.entries<Bits>(row, {})) {
    spread_ = __clz(problem.input.n | kPieceLength);
  }

  // A NaN counts as -inf, as does what lies past the end.
  JAX_TOPK_DEVICE float logit(uint32_t bits) const {
    return fmaxf(to_float<Bits>(bits, problem_.type), -INFINITY);
  }
  JAX_TOPK_DEVICE float logit_at(uint32_t index) const { return logit(__ldg(entries_ + index)); }
  JAX_TOPK_DEVICE Vector<Bits> load(uint32_t first) const {
    return load_clipped(entries_, first, problem_.input.n, problem_.input.codec.padding);
  }

  JAX_TOPK_DEVICE KeyIndex item(uint32_t key, uint32_t index) const {
    return make_item(key, index << spread_);
  }
  JAX_TOPK_DEVICE uint32_t index(KeyIndex item) const { return index_of(item) >> spread_; }
  JAX_TOPK_DEVICE KeyIndex to_end_of_piece(KeyIndex item) const {
    return item | ((kPieceLength << spread_) - 1);
  }

 private:
  const LogitsProblem& problem_;
  const Bits* entries_;
  int spread_;
};

// Returns how many of this thread's entries come ahead of the token.
template <typename Bits>
JAX_TOPK_DEVICE uint32_t read_pieces(const LogitsProblem& problem, const PiecesPlan& plan,
                                     const PiecedRow<Bits>& row, Cluster cluster, uint32_t token,
                                     float temperature) {
  const auto first_of = [&](uint32_t piece, uint32_t depth) {
    return (piece * kTileVectors + 32 * depth + lane_id()) * row.kLength;
  };
  Vector<Bits> next[kTileDepth];
  const auto load = [&](uint32_t piece) {
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth)
      if (piece < plan.count) next[depth] = row.load(first_of(piece, depth));
  };
  const uint32_t stride = cluster.blocks * warp_count();
  uint32_t piece = cluster.block * warp_count() + __shfl_sync(kAllLanes, warp_id(), 0), ahead = 0;
  load(piece);
  const uint32_t own_key =
      token < uint32_t(problem.input.n) ? key_of_float(row.logit_at(token)) : 0;
#pragma unroll 1
  for (; piece < plan.count; piece += stride) {
    Vector<Bits> entries[kTileDepth];
    uint32_t best_key = ~0u;
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth) entries[depth] = next[depth];
    load(piece + stride);
#pragma unroll
    for (uint32_t i = 0; i < kTileDepth * row.kLength; ++i) {
      const uint32_t depth = i / row.kLength, place = i % row.kLength;
      const uint32_t key = key_of_float(row.logit(entries[depth][place]));
      best_key = min(best_key, key);
      ahead += key < own_key + (first_of(piece, depth) + place < token);
    }
    best_key = warp_min(best_key);
    const ByMass<Bits> by_mass(problem, float_of_key(best_key), temperature);
    float sum = 0;
#pragma unroll
    for (uint32_t i = 0; i < kTileDepth * row.kLength; ++i)
      sum += by_mass.ratio(by_mass.logit_of_bits(entries[i / row.kLength][i % row.kLength]));
#pragma unroll
    for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    if (lane_id() == 0) plan.pieces.data()[piece] = make_item(best_key, __float_as_uint(sum));
  }
  return ahead;
}

// An item for each piece: its best key, at its first index.
template <typename Bits>
struct PieceItems {
  const PiecedRow<Bits>& row;
  const PiecesPlan& plan;

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
    for (uint32_t piece = threadIdx.x; piece < plan.count; piece += blockDim.x)
      visit(row.item(key_of(plan.pieces.data()[piece]), piece * row.kPieceLength));
  }
};

template <typename Bits>
struct ChosenItems {
  const PiecedRow<Bits>& row;
  const PiecesStorage& storage;

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < storage.chosen_count * kTileVectors; i += blockDim.x) {
      const uint32_t first = storage.chosen[i / kTileVectors] + i % kTileVectors * row.kLength;
      const Vector<Bits> entries = row.load(first);
#pragma unroll
      for (uint32_t place = 0; place < row.kLength; ++place)
        visit(row.item(key_of_float(row.logit(entries[place])), first + place));
    }
  }
};

// Lists at least the `wanted` best items, and returns how many. Some may be from past the row's
// end.
template <typename Bits>
JAX_TOPK_DEVICE uint32_t list_best(const PieceItems<Bits>& pieces, KeyRange all, uint32_t wanted,
                                   PiecesStorage& storage) {
  KeyIndex cutoff = kWorstItem;
  if (wanted <= all.inside)
    cutoff = select_rank(pieces, all, wanted, wanted + kSparePieces, storage.select).worst;
  pieces.for_each([&](KeyIndex item) {
    if (item <= cutoff)
      storage.chosen[atomicAdd(&storage.chosen_count, 1u)] = pieces.row.index(item);
  });
  __syncthreads();

  const ChosenItems<Bits> chosen{pieces.row, storage};
  const auto list_up_to = [&](KeyIndex last) {
    chosen.for_each([&](KeyIndex item) {
      const uint32_t slot = item <= last ? atomicAdd(&storage.select.listed, 1u) : kListCapacity;
      if (slot < kListCapacity) storage.listed[slot] = item;
    });
    __syncthreads();
    return storage.select.listed;
  };
  cutoff = min(pieces.row.to_end_of_piece(cutoff), make_item(key_of_float(-INFINITY), ~0u));
  const uint32_t count = list_up_to(cutoff);
  const uint32_t most = 2 * wanted + kSpareItems;
  if (count <= most) return count;
  const KeyRange few =
      select_rank(chosen, KeyRange{all.best, cutoff, 0, count}, wanted, most, storage.select);
  if (threadIdx.x == 0) storage.select.listed = 0;
  __syncthreads();
  return list_up_to(few.worst);
}

template <typename Bits>
__global__ void __launch_bounds__(kMaxBlockThreads)
    sum_pieces(const __grid_constant__ LogProbsProblem problem,
               const __grid_constant__ PiecesPlan plan) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const int64_t number = cluster.row();
  const PiecedRow<Bits> row(problem, number);
  const Request request = request_of(problem, number);
  const uint32_t token = problem.word(Word::kToken, number);
  PiecesStorage& storage = shared<PiecesStorage>();
  storage.select.reset();
  if (threadIdx.x == 0) storage.total = {}, storage.chosen_count = 0;

  const uint32_t ahead = cluster_sum(
      cluster, read_pieces(problem, plan, row, cluster, token, request.temperature), storage.ahead);
  KeyIndex* pieces = plan.pieces.data();
  if (cluster.blocks > 1) {
    for (uint32_t i = threadIdx.x; cluster.is_leader() && i < plan.count; i += blockDim.x)
      pieces[i] = read_from_block(pieces + i, i / warp_count() & (cluster.blocks - 1));
    cluster.sync();
    if (!cluster.is_leader()) return;
  }

  const PieceItems<Bits> items{row, plan};
  const KeyRange all = range_of_all(items, plan.count, storage.select);
  const float best = float_of_key(key_of(all.best));
  const ByMass<Bits> by_mass(problem, best, request.temperature);
  Summary own;
  for (uint32_t i = threadIdx.x; i < plan.count; i += blockDim.x)
    own.weight +=
        by_mass.mass(float_of_key(key_of(pieces[i])), __uint_as_float(index_of(pieces[i])));
  const LogProbOf log_prob_of{best, request.temperature,
                              by_mass.in_bests(summarize({0, 1}, own, storage.total).weight)};
  const bool is_alone = keeps_only_best(request, best);
  const auto log_prob = [&](float logit, bool is_first) {
    return !is_alone ? log_prob_of(logit) : is_first ? 0 : -INFINITY;
  };

  const uint32_t count = list_best(items, all, problem.num_top, storage);
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
    const KeyIndex item = storage.listed[i];
    uint32_t place = 0;
    for (uint32_t other = 0; other < count; ++other) place += storage.listed[other] < item;
    if (place >= problem.num_top) continue;
    write_top(problem, number, place, log_prob(float_of_key(key_of(item)), place == 0),
              row.index(item));
  }
  if (threadIdx.x == 0) {
    const bool exists = token < uint32_t(problem.input.n);
    problem.chosen[number] = exists ? log_prob(row.logit_at(token), ahead == 0) : -INFINITY;
    problem.rank[number] = exists ? int32_t(ahead) : -1;
  }
}

}  // namespace

void launch_log_probs(Stream& stream, const LogProbsProblem& problem, bool has_filter,
                      const DeviceLimits& device) {
  const TopKProblem& input = problem.input;
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  if (input.n <= tuning.max_held_for_log_probs)
    return launch_held_log_probs(stream, problem, device);
  const CandidatesPlan usual = plan_candidates<PiecesStorage>(input, device, tuning);
  PiecesPlan plan{{usual.threads, usual.cluster_blocks, sizeof(PiecesStorage)},
                  ceil_div<uint32_t>(input.row_bytes(), kTileVectors * kVectorBytes)};
  append(plan.pieces, plan.count, plan.shared_bytes);
  with_element_bits(input.element_bytes, [&](auto bits) {
    stream.launch(sum_pieces<decltype(bits)>, plan.launch(input.rows), problem, plan);
  });
  if (has_filter) launch_renormalising(stream, problem, device);
}

}  // namespace jax_topk
