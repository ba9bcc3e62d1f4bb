// Selection where k comes with the data, and so can size nothing. It finds a threshold, the last
// item that is kept, among candidates: the best few, listed in a cluster's shared memory during one
// read, or else the whole row, read again for each step.
#pragma once

#include "select/band.cuh"
#include "select/cutoff.cuh"

namespace jax_topk {

struct ItemRange {
  KeyIndex first, last;

  JAX_TOPK_DEVICE bool holds(KeyIndex item) const { return item >= first && item <= last; }
};

// A kernel's shared memory starts with it. `MaxSum` is RadixSelect's.
template <typename MaxSum>
struct CandidatesStorage {
  SelectStorage sample;
  SummaryStorage of_list, of_row;
  BandStorage bands[2];  // For a count, and for a mass.
  typename RadixSelect<Cluster, MaxSum>::Storage select;
};

template <typename Bits>
struct RowShare {
  const Row<Bits>& row;
  Cluster cluster;

  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
    row.for_each(visit, cluster.block, cluster.blocks);
  }
};

struct RowThreshold {
  KeyIndex last;
  uint32_t turn;
};

// `Candidates::threshold` with no list. Inlined, it would make the listed path spill more.
template <typename Bits, typename MaxSum, typename Weight, typename Sum>
JAX_TOPK_COLD RowThreshold threshold_in_row(const TopKProblem& problem, const CandidatesPlan& plan,
                                            Weight by, WeightedRange<Sum> range, Sum target,
                                            uint32_t turn) {
  const Cluster cluster = Cluster::of_block(plan.cluster_blocks);
  const Row<Bits> row(problem, cluster.row());
  auto& storage = shared<CandidatesStorage<MaxSum>>();
  RadixSelect<Cluster, MaxSum> select(storage.select, turn);
  const Band band(row, cluster, by, select, plan, storage.bands[sizeof(Sum) > 4]);
  range = band.narrow(range, target)
              ? select.narrow(cluster, band.list(), by, range, target, target)
              : select.narrow(cluster, RowShare<Bits>{row, cluster}, by, range, target, target);
  return {range.worst, select.turn()};
}

template <typename Bits, typename MaxSum = uint32_t>
class Candidates {
 public:
  // Only items in `allowed` compete. It never splits a run of equal keys, and has all items if it
  // has the worst.
  JAX_TOPK_DEVICE Candidates(const Row<Bits>& row, Cluster cluster, ItemRange allowed,
                             const CandidatesPlan& plan)
      : row_(row),
        cluster_(cluster),
        scope_(cluster),
        allowed_(allowed),
        cutoff_(allowed.last),
        plan_(plan),
        storage_(shared<CandidatesStorage<MaxSum>>()),
        select_(storage_.select) {
    clear(&storage_.select.histograms);
    clear(&storage_.bands);
    if (threadIdx.x == 0) storage_.of_list = storage_.of_row = {};
  }

  // Lists a few more than `row.winners` items if they fit. Returns the range of the candidates,
  // which are at least `needed`, or all that there are.
  JAX_TOPK_DEVICE KeyRange fill(uint32_t needed) {
    const bool is_short = row_.length() <= min(plan_.capacity, kUnsampledPerThread * blockDim.x);
    if (is_short || row_.winners <= plan_.capacity * cluster_.blocks / 4 * kListQuarters) {
      const Summary listed = list_best(is_short);
      if (listed.weight < kOverflow && (listed.weight >= needed || cutoff_ == allowed_.last))
        return range(listed);
    } else {
      __syncthreads();  // For the constructor's zeros.
    }
    widen();
    if (allowed_.last == kWorstItem) return range_of({0, static_cast<Bits>(~0u)}, row_.length());
    Summary own;
    for_each([&](KeyIndex item) { count(item, own); });
    return range(summarize(cluster_, own, storage_.of_row));
  }

  // The last of the `winners` best, which `all` must hold. `widen` may not follow: the scope may
  // have shrunk to one block, which would then see only its own part of the row.
  JAX_TOPK_DEVICE KeyIndex last_winner(KeyRange all, uint32_t winners) {
    gather_if_short();
    return threshold(ByCount{}, all, winners);
  }

  // The candidates up to the result are the fewest whose weights reach `target`.
  template <typename Weight, typename Sum>
  JAX_TOPK_DEVICE KeyIndex threshold(const Weight& by, WeightedRange<Sum> range, Sum target) {
    if (is_listed_) return select_.narrow(scope_, list(), by, range, target, target).worst;
    const RowThreshold found =
        threshold_in_row<Bits, MaxSum>(row_.problem, plan_, by, range, target, select_.turn());
    select_.turn() = found.turn;
    return found.last;
  }

  JAX_TOPK_DEVICE bool is_listed() const { return is_listed_; }
  // Makes the whole row the candidates.
  JAX_TOPK_DEVICE void widen() { is_listed_ = false, cutoff_ = allowed_.last; }
  // Every allowed item up to this one is a candidate.
  JAX_TOPK_DEVICE KeyIndex cutoff() const { return cutoff_; }

  // `for_each` shows each candidate to one block of this scope. Some may not be allowed.
  JAX_TOPK_DEVICE Cluster scope() const { return scope_; }
  template <typename Visit>
  JAX_TOPK_DEVICE void for_each(Visit visit) const {
    if (is_listed_) return list().for_each(visit);
    row_.for_each(visit, cluster_.block, cluster_.blocks);
  }

  // If they are listed, this block's part of the whole cluster's.
  JAX_TOPK_DEVICE SharedList own_list() const { return {plan_.items.data(), listed_}; }

 private:
  static constexpr uint64_t kOverflow = uint64_t{1} << 32;  // More than any count.

  JAX_TOPK_DEVICE SharedList list() const { return {plan_.items.data(), max(listed_, gathered_)}; }

  JAX_TOPK_DEVICE Summary list_best(bool takes_all) {
    TileReader<Bits> reader(row_, cluster_.block, cluster_.blocks);  // Its loads overlap sampling.
    const GrowingList list{plan_.items.data(), &storage_.sample.reset().listed, plan_.capacity};
    if (takes_all) {
      __syncthreads();
    } else {
      cutoff_ = min(cutoff_, estimate_cutoff(row_, reader, plan_.sampling, storage_.sample));
    }
    collect(row_, reader, cluster_, cutoff_, list);
    __syncthreads();
    const bool fits = *list.count <= list.capacity;
    is_listed_ = true, listed_ = fits ? *list.count : 0;
    Summary own{{}, fits ? 0 : kOverflow};
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < listed_; i += blockDim.x) {
      count(list.items[i] = item_of_collected(row_, list.items[i]), own);
    }
    return summarize(cluster_, own, storage_.of_list);
  }

  // Every block takes a copy of a short list, and spares itself the cluster's barriers.
  JAX_TOPK_DEVICE void gather_if_short() {
    if (cluster_.blocks == 1 || !is_listed_) return;
    const uint32_t of_lane =
        lane_id() < cluster_.blocks
            ? read_from_block(&storage_.sample.listed, cluster_.after(lane_id()))
            : 0;
    const uint32_t total = warp_sum(of_lane);
    if (total > min(plan_.capacity, kGatheredPerThread * blockDim.x)) return;
    fetch_from_cluster(plan_.items.data(), cluster_, of_lane);
    __syncthreads();
    gathered_ = total, scope_ = {0, 1};
  }

  JAX_TOPK_DEVICE void count(KeyIndex item, Summary& summary) const {
    if (allowed_.holds(item)) summary.keys.include(key_of(item)), ++summary.weight;
  }

  JAX_TOPK_DEVICE KeyRange range(const Summary& summary) const {
    KeyRange all = range_of(summary.keys, static_cast<uint32_t>(summary.weight));
    all.worst = min(all.worst, cutoff_);
    return all;
  }

  const Row<Bits>& row_;
  Cluster cluster_, scope_;
  ItemRange allowed_;
  KeyIndex cutoff_;
  const CandidatesPlan& plan_;
  CandidatesStorage<MaxSum>& storage_;
  RadixSelect<Cluster, MaxSum> select_;
  bool is_listed_ = false;
  uint32_t listed_ = 0, gathered_ = 0;
};

}  // namespace jax_topk
