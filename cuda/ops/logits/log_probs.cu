// log_probs' first launch, which is all that a row needs if it has a small top-k, or neither top-k
// nor top-p. A warp sums a piece of the row, relative to that piece's best entry. The best entries,
// and any that meet min-p, lie in the pieces whose best are best, so only those are read again.
// Pieces go by index and add up in fixed point, so no launch or address can change a bit.
#include "ops/logits/log_probs.cuh"

namespace jax_topk {
namespace {

// A radix select stops with this many too many, since another round would cost more than they do.
constexpr uint32_t kSparePieces = 3, kSpareBests = 16, kSpareItems = 64;
constexpr uint32_t kListCapacity = 2 * kMaxTop + kSpareItems;

struct PiecesStorage {
  SelectStorage select;
  SummaryStorage total;
  WarpResults best, ahead;
  uint32_t chosen_count, chosen[kMaxTop + kSparePieces];  // Their first indices.
  KeyIndex listed[kListCapacity], ranked[kMaxTop];
};

struct PiecesPlan : ClusterPlan {
  uint32_t count;
  SharedArray<KeyIndex> pieces;  // The best entry's key, above the bits of the sum.
};

template <typename Bits>
using Piece = Vector<Bits>[kTileDepth];  // A lane's share of it.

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

  // Of the vectors that this lane takes.
  static JAX_TOPK_DEVICE uint32_t first_of(uint32_t piece, uint32_t depth) {
    return (piece * kTileVectors + 32 * depth + lane_id()) * kLength;
  }
  JAX_TOPK_DEVICE void load_piece(uint32_t piece, Piece<Bits>& entries) const {
    if constexpr (sizeof(Bits) == 2) {
      if (!is_vector_aligned(entries_) && (piece + 1) * kPieceLength <= uint32_t(problem_.input.n))
        return load_unaligned(entries_ + first_of(piece, 0), 32 * kLength, entries);
    }
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth)
      entries[depth] = load(first_of(piece, depth));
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

// A warp takes every `stride`th piece.
struct OwnPieces {
  uint32_t first, stride;

  JAX_TOPK_DEVICE explicit OwnPieces(Cluster cluster)
      : first(cluster.block * warp_count() + __shfl_sync(kAllLanes, warp_id(), 0)),
        stride(cluster.blocks * warp_count()) {}
};

// Of the entries that are not below `least`, relative to the one that has `best_key`.
template <typename Bits>
JAX_TOPK_DEVICE KeyIndex key_and_sum(const LogitsProblem& problem, const Piece<Bits>& entries,
                                     uint32_t best_key, float temperature,
                                     float least = -INFINITY) {
  constexpr uint32_t kLength = Vector<Bits>::kLength;
  const ByMass<Bits> by_mass(problem, float_of_key(best_key), temperature);
  float sum = 0;
#pragma unroll
  for (uint32_t i = 0; i < kTileDepth * kLength; ++i) {
    const float logit = by_mass.logit_of_bits(entries[i / kLength][i % kLength]);
    if (!(logit < least)) sum += by_mass.ratio(logit);
  }
#pragma unroll
  for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return make_item(best_key, __float_as_uint(sum));
}

// Returns how many of this thread's entries come ahead of the token.
template <typename Bits>
JAX_TOPK_DEVICE uint32_t read_pieces(const LogitsProblem& problem, const PiecesPlan& plan,
                                     const PiecedRow<Bits>& row, Cluster cluster, uint32_t token,
                                     float temperature) {
  const OwnPieces own(cluster);
  Piece<Bits> next;
  if (own.first < plan.count) row.load_piece(own.first, next);
  uint32_t ahead = 0;
  const uint32_t own_key =
      token < uint32_t(problem.input.n) ? key_of_float(row.logit_at(token)) : 0;
#pragma unroll 1
  for (uint32_t piece = own.first; piece < plan.count; piece += own.stride) {
    Piece<Bits> entries;
    uint32_t best_key = ~0u;
#pragma unroll
    for (uint32_t depth = 0; depth < kTileDepth; ++depth) entries[depth] = next[depth];
    if (piece + own.stride < plan.count) row.load_piece(piece + own.stride, next);
#pragma unroll
    for (uint32_t i = 0; i < kTileDepth * row.kLength; ++i) {
      const uint32_t depth = i / row.kLength, place = i % row.kLength;
      const uint32_t key = key_of_float(row.logit(entries[depth][place]));
      best_key = min(best_key, key);
      ahead += key < own_key + (row.first_of(piece, depth) + place < token);
    }
    const KeyIndex summed = key_and_sum(problem, entries, warp_min(best_key), temperature);
    if (lane_id() == 0) plan.pieces.data()[piece] = summed;
  }
  return ahead;
}

// Takes what falls short of min-p out of this warp's sums. Returns the lowest logit that stays.
template <typename Bits>
JAX_TOPK_DEVICE float apply_min_p(const LogitsProblem& problem, const PiecesPlan& plan,
                                  const PiecedRow<Bits>& row, Cluster cluster,
                                  const Request& request, WarpResults& storage) {
  const OwnPieces own(cluster);
  KeyIndex* pieces = plan.pieces.data();
  KeyIndex best = kWorstItem;
  __syncwarp();
  for (uint32_t i = own.first + lane_id() * own.stride; i < plan.count; i += 32 * own.stride)
    best = min(best, pieces[i]);
  best = cluster_best(cluster, best, storage);
  const float least =
      least_logit(log_of_min_p(request), float_of_key(key_of(best)), request.temperature);
#pragma unroll 1
  for (uint32_t piece = own.first; piece < plan.count; piece += own.stride) {
    const uint32_t best_key = key_of(pieces[piece]);
    KeyIndex summed = make_item(best_key, 0);
    if (!(float_of_key(best_key) < least)) {
      Piece<Bits> entries;
      row.load_piece(piece, entries);
      summed = key_and_sum(problem, entries, best_key, request.temperature, least);
    }
    __syncwarp();
    if (lane_id() == 0) pieces[piece] = summed;
  }
  return least;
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
    for_each_in_place([&](KeyIndex item, uint32_t) { visit(item); });
  }

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each_in_place(Visit visit) const {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < storage.chosen_count * kTileVectors; i += blockDim.x) {
      const uint32_t first = storage.chosen[i / kTileVectors] + i % kTileVectors * row.kLength;
      const Vector<Bits> entries = row.load(first);
#pragma unroll
      for (uint32_t place = 0; place < row.kLength; ++place)
        visit(row.item(key_of_float(row.logit(entries[place])), first + place), place);
    }
  }
};

// With few pieces, their best entries are too few to bound a list. These are a finer sample: each
// thread's best at several places of its vectors.
struct ThreadBests {
  static constexpr uint32_t kCount = kMaxTop / 32;
  KeyIndex items[kCount] = {kWorstItem, kWorstItem, kWorstItem, kWorstItem};

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (const KeyIndex item : items) {
      if (item != kWorstItem) visit(item);
    }
  }
};

template <typename Bits>
JAX_TOPK_DEVICE KeyIndex finer_cutoff(const ChosenItems<Bits>& chosen, uint32_t wanted,
                                      PiecesStorage& storage) {
  ThreadBests own;
  chosen.for_each_in_place([&](KeyIndex item, uint32_t place) {
    own.items[place % own.kCount] = min(own.items[place % own.kCount], item);
  });
  const uint32_t count = own.kCount * min(blockDim.x, storage.chosen_count * kTileVectors);
  const KeyRange all = range_of_all(own, count, storage.select);
  return select_rank(own, all, wanted, wanted + kSpareBests, storage.select).worst;
}

// Lists at least the `wanted` best items, and returns how many. Some may be from past the row's
// end.
template <typename Bits>
JAX_TOPK_DEVICE uint32_t list_best(const PieceItems<Bits>& pieces, KeyRange all, uint32_t wanted,
                                   PiecesStorage& storage) {
  KeyIndex cutoff = kWorstItem;
  if (wanted <= all.inside) {
    // The worst piece is never a spare: it may be all but empty, and its best would bound nothing.
    const uint32_t most = max(wanted, min(wanted + kSparePieces, all.inside - 1));
    cutoff = select_rank(pieces, all, wanted, most, storage.select).worst;
  }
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
  if (5 * wanted > 4 * all.inside) cutoff = min(cutoff, finer_cutoff(chosen, wanted, storage));
  const uint32_t count = list_up_to(cutoff);
  const uint32_t most = 2 * wanted + kSpareItems;
  if (count <= most) return count;
  const KeyRange few =
      select_rank(chosen, KeyRange{all.best, cutoff, 0, count}, wanted, most, storage.select);
  if (threadIdx.x == 0) storage.select.listed = 0;
  __syncthreads();
  return list_up_to(few.worst);
}

// Puts the `wanted` best items in `storage.ranked`, best first. It ends with a barrier.
template <typename Bits>
JAX_TOPK_DEVICE void rank_best(const PieceItems<Bits>& pieces, KeyRange all, uint32_t wanted,
                               PiecesStorage& storage) {
  const uint32_t count = list_best(pieces, all, wanted, storage);
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
    const KeyIndex item = storage.listed[i];
    uint32_t place = 0;
    for (uint32_t other = 0; other < count; ++other) place += storage.listed[other] < item;
    if (place < wanted) storage.ranked[place] = item;
  }
  __syncthreads();
}

// The survivors are a prefix of the ranking.
struct Prefix {
  uint32_t length;
  Mass mass;
};

// What top-p and `least` leave of the `most` best, in a draw's arithmetic. One warp calls it.
template <typename Bits>
JAX_TOPK_DEVICE Prefix prefix_of_ranked(const KeyIndex* ranked, uint32_t most,
                                        const ByMass<Bits>& by_mass, float top_p, float least) {
  const auto logit_at = [&](uint32_t place) {
    return place < most ? float_of_key(key_of(ranked[place])) : -INFINITY;
  };
  Mass total = 0, before = 0;
  for (uint32_t place = lane_id(); place < most; place += 32)
    total += by_mass.mass(logit_at(place));
  const Mass target = top_p < 1 ? nucleus(top_p, warp_wide_sum(total)) : ~Mass{0};
  Prefix own{};
#pragma unroll 1
  for (uint32_t first = 0; first < most; first += 32) {
    const float logit = logit_at(first + lane_id());
    const Mass mass = by_mass.mass(logit), through = before + warp_inclusive_sum(mass);
    if (logit > -INFINITY && !(logit < least) && through - mass < target)
      ++own.length, own.mass += mass;
    before = __shfl_sync(kAllLanes, through, 31);
  }
  return {warp_sum(own.length), warp_wide_sum(own.mass)};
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

  uint32_t ahead = read_pieces(problem, plan, row, cluster, token, request.temperature);
  float least = -INFINITY;
  if (request.min_p > 0 && is_unranked(request, problem.input.n))
    least = apply_min_p(problem, plan, row, cluster, request, storage.best);
  ahead = cluster_sum(cluster, ahead, storage.ahead);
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
  Prefix kept{uint32_t(problem.input.n), summarize({0, 1}, own, storage.total).weight};

  const bool is_alone = keeps_only_best(request, best);
  const uint32_t most = max_survivors(request, problem.input.n);
  const bool has_small_top_k = !is_alone && most <= kMaxTop;
  rank_best(items, all, max(problem.num_top, has_small_top_k ? most : 0), storage);
  if (warp_id() != 0) return;
  if (has_small_top_k) {
    least = least_logit(log_of_min_p(request), best, request.temperature);
    kept = prefix_of_ranked(storage.ranked, most, by_mass, request.top_p, least);
  }

  const LogProbOf log_prob_of{best, request.temperature, by_mass.in_bests(kept.mass)};
  const auto log_prob = [&](float logit, uint32_t rank) {
    if (is_alone) return rank == 0 ? 0 : -INFINITY;
    return rank >= kept.length || logit < least ? -INFINITY : log_prob_of(logit);
  };
  for (uint32_t place = lane_id(); place < problem.num_top; place += 32) {
    const KeyIndex item = storage.ranked[place];
    write_top(problem, number, place, log_prob(float_of_key(key_of(item)), place), row.index(item));
  }
  if (lane_id() == 0) {
    const bool exists = token < uint32_t(problem.input.n);
    problem.chosen[number] = exists ? log_prob(row.logit_at(token), ahead) : -INFINITY;
    problem.rank[number] = exists ? int32_t(ahead) : -1;
  }
}

}  // namespace

void launch_log_probs(Stream& stream, const LogProbsProblem& problem, bool has_ranked_rows,
                      const DeviceLimits& device) {
  const TopKProblem& input = problem.input;
  const LogitsTuning tuning = tuning_for(device, kLogitsTuning);
  if (input.n <= tuning.max_held_for_log_probs)
    return launch_held_log_probs(stream, problem, has_ranked_rows, device);
  const CandidatesPlan usual = plan_candidates<PiecesStorage>(input, device, tuning);
  PiecesPlan plan{{usual.threads, usual.cluster_blocks, sizeof(PiecesStorage)},
                  ceil_div<uint32_t>(input.row_bytes(), kTileVectors * kVectorBytes)};
  append(plan.pieces, plan.count, plan.shared_bytes);
  with_element_bits(input.element_bytes, [&](auto bits) {
    stream.launch(sum_pieces<decltype(bits)>, plan.launch(input.rows), problem, plan);
  });
  if (has_ranked_rows) launch_renormalising(stream, problem, device);
}

}  // namespace jax_topk
