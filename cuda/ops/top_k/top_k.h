// The host side of top_k, and its tuned numbers. benchmarks/sweep.py shows what a change does.
#pragma once

#include "arch/stream.h"
#include "common/top_k_problem.h"
#include "select/tuning.h"

namespace jax_topk {

struct TopKTuning : SelectTuning {
  // Entries per lane of the network. More means fewer merges across lanes, but fewer warps.
  int network_lane_entries = 128;
  // The network's cost grows with k and is paid by every entry; the other kernels' is not. It takes
  // the shortest rows, unless many winners must be sorted a second time, by index,
  int network_max_n = 256, network_max_k_by_index = 64;
  // and longer ones where the winners are a good part. Its limit is lower for 32 bits on an idle
  // chip, since one warp's network of 64-bit items is slower than a block, though it is less work.
  int network_entries_per_winner = 4, dense_max_n = 1024, idle_dense_max_n = 512;
  // Items of 16-bit entries are half the work, so it takes those further, and most if it can
  // go by vectors.
  int narrow_max_k = 32, narrow_max_n = 1024, busy_narrow_max_k = 64, busy_narrow_max_n = 32768;
  // Going by vectors folds an eighth of the entries and then 8 k more, after a second wait for
  // loads.
  int vectors_min_n = 128, idle_vectors_min_n = 2048, vectors_entries_per_winner = 24;
  // Its lanes repeat each other's last merges, so a row has as few as fill the chip once, or up to
  // eight that each read this many entries.
  int vectors_lanes_per_multiprocessor = 512, vectors_lane_entries = 256;
  // With fewer entries for each winner, sorting all truncated keys beats selecting whole ones. In
  // longer rows they too often collide, and on an idle chip the slowest warp counts. At most 512.
  int whole_entries_per_winner = 8, whole_max_n = 256, idle_whole_max_n = 64;
  // On an idle chip, so many rounds of a tournament are quicker than screening or sorting.
  int tournament_max_k = 12, tournament_entries_per_winner = 8;
  // Screening pays only past the shortest rows, and compares all pairs of candidates.
  int screened_min_n = 33, screened_max_k = 48;

  // Keys in registers cost more for each entry than a filter does, but less for each row and each
  // winner. So they take short rows, small problems, and rows with this share of winners. The share
  // is less in a single wave of blocks, where no read is there to hide a filter's finish.
  int resident_max_row_bytes = 32 << 10, narrow_resident_max_row_bytes = 8 << 10;
  int small_entries_per_multiprocessor = 16 << 10;
  int resident_entries_per_winner = 16, one_wave_entries_per_winner = 32;
  // A cluster's rounds are slower, so it is for rows that need it, or that leave the chip idle.
  int resident_block_max_n = 32768, small_resident_block_max_n = 16384, resident_share = 8192;
  // Wide digits save a round, if the block is large enough to clear and sum their bins quickly.
  // The kernel takes 8 to 11 bits.
  int digit_bits = 8, wide_digit_bits = 11, wide_digits_min_n = 4097;

  // The two-stage kernel's leader reads k groups again, alone. Its other limits are those of a
  // cluster: each block must have enough to read, and not too much,
  int two_stage_max_bytes_again = 40 << 10;
  int two_stage_min_share_bytes = 8 << 10, two_stage_max_share_bytes = 112 << 10;
  // and only a few of the largest clusters fit the chip at once.
  int two_stage_usual_blocks = 4, two_stage_max_rows_for_more = 6;
  // By index, a shorter row is quicker in one block's registers.
  int two_stage_min_bytes_by_index = 33 << 10;
  // Candidates. A row that is in order has up to 64 for each winner.
  int two_stage_capacity = 4608;

  // A block's largest size when rows are plenty. More leaves fewer rows in flight.
  int busy_threads = 256;
  // With threads to spare, a row takes this many even if each has little to read.
  int min_idle_threads = 128;
  // What each must have to read for the row to take more, and more than `idle_threads`.
  int min_bytes_per_thread = 128, large_block_bytes_per_thread = 1024;
  // Many winners take much shared memory, which leaves room for few blocks; more threads make up
  // for it, and cost nothing on an idle chip.
  int winners_per_thread = 8, idle_winners_per_thread = 2;
  // Twice the threads pay with this much to read for each winner. It takes twice as much if they
  // need no sort, or if the row is ragged, and so taken to be half full.
  int bytes_per_winner_to_double = 64;
  // Fewer blocks save less than a cluster costs. Its leader orders the winners, so they must be
  // few.
  int min_cluster_shares = 4, cluster_entries_per_winner = 16;
  // With this many for each row, half of them can keep the memory busy.
  int many_idle_multiprocessors = 4;
  // What a candidate costs, in sampled entries.
  float candidate_cost = 4;
  // Room for candidates above the usual count. More takes shared memory; less, a second read.
  float capacity_deviations = 4;
  // A few bins for each thread come free, and spread candidates that span many powers of two.
  int free_bins_per_thread = 4;

  // With this many multiprocessors idle for each at work, the grid's three launches beat one.
  int idle_ratio_for_grid = 4;
  // Past this many winners, the grid orders them sooner than one block. More spare room there saves
  // rounds of radix select, and lengthens the sort.
  int max_winners_to_finish = 4096, spare_finish_items = 2048;
  // Every slice searches every tile, so past this many candidates a merge sort is quicker.
  int max_candidates_to_slice = 1 << 22;
  // Where rows do not divide the chip, this many waves of blocks even the load out.
  int uneven_waves = 4;
};

constexpr TuningRow<TopKTuning> kTopKTuning[] = {{90}};  // Measured on an H100.

// The values are part of the FFI signature.
enum class KernelFamily : int32_t { kAny = 0, kBitonic = 1, kSampled = 2 };

void launch_top_k(Stream& stream, const TopKProblem& problem, KernelFamily family,
                  const DeviceLimits& device);

}  // namespace jax_topk
