// The host side of filter_logits, sample and log_probs, and their tuned numbers.
#pragma once

#include <type_traits>

#include "arch/stream.h"
#include "common/top_k_problem.h"
#include "select/tuning.h"

namespace jax_topk {

// Where only its mass limits the survivors, one entry in this many is listed. Nuclei are seldom
// larger, and one that is costs a few more reads. A list's length comes from a sample, so the
// kernel aims for this many eighths of the room at most.
constexpr int kEntriesPerNucleusCandidate = 14, kNucleusEighths = 5;

// A draw by rejection scores only the luckiest entries. With this many, one row in 10^5 needs a
// second round.
constexpr float kExpectedContenders = 12;
// It guesses that an unlisted entry has this share of the last listed one's mass. A wrong guess
// costs noise for the whole row if it is too high, and a read if it is too low.
constexpr float kFlatTailShare = 1.f / 32;

struct LogitsTuning : CandidatesTuning {
  // A row gets a block for each so many that it lists. Fewer leaves a misled sample more room.
  int nucleus_candidates_per_block = 5461;
  // For each block of log_probs. The band that a longer row's sample gives would overflow its list.
  int max_entries_for_a_band = 160 << 10;
  // A draw among up to this many sorts them, if the row is not so long that its candidates
  // overflow. More take more shared memory, and a thread each.
  int max_ranked = 512, ranked_capacity = 4096, ranked_max_n = 1 << 22;
  // A row stays in registers up to this length, since a block's radix select is then mostly fixed
  // costs. log_probs goes further, as that can save it a launch.
  int max_held = 512, max_held_for_log_probs = 2048;
  // A thread holds few entries if the chip is idle, or if a row up to this long is to be written or
  // only summed. More threads then repeat the row's fixed work, but their accesses are adjacent.
  int max_thinly_held = 32;

  // With neither top-k nor top-p, a tile's entries and its rows. More spread its barriers further,
  // and fill the chip later.
  int min_divide_tile = 1024, divide_tile = 4096, max_divide_rows = 512;
  int divided_per_thread = 8, divided_per_thread_with_min_p = 16, divided_per_idle_thread = 4;
  // Where a tile finds its rows' best entries. Several rows of float32 are quicker with fewer.
  int searched_per_thread = 32;
  // With few entries in all, latency counts, and a row this long waits in a block's registers.
  int held_entries_per_multiprocessor = 16 << 10, min_held_row = 512;
  // Of a row that its pieces could not settle. Few need that, and a cluster takes longer to launch.
  int settled_per_block = 1 << 19, settled_per_thread = 256;
};

constexpr TuningRow<LogitsTuning> kLogitsTuning[] = {{90}};  // Measured on an H100.

struct Request {
  float temperature;
  int32_t top_k;
  float top_p, min_p;
};

// A row's settings are words. A draw has a key too, and the row's number among those that share it.
// How many do is given only to ask for jax_high_dynamic_range_gumbel's noise.
// log_probs has a token instead, and a division with min-p has the row's best logit.
enum class Word {
  kTemperature,
  kTopK,
  kTopP,
  kMinP,
  kKeyHigh,
  kKeyLow,
  kRow,
  kRows,
  kToken = kKeyHigh,
  kBest = kKeyHigh
};
constexpr int kFilterWords = int(Word::kKeyHigh), kDrawWords = int(Word::kRows),
              kWideDrawWords = kDrawWords + 1, kLogProbsWords = int(Word::kToken) + 1;

struct Setting {
  const uint32_t* first;
  uint32_t stride;  // 0 where the rows share it.
};

struct LogitsProblem {
  TopKProblem input;  // Its k is n, and it has no results.
  ElementType type;
  int32_t words;
  Setting settings[kWideDrawWords];
  float* filtered;  // One of these two is null.
  int32_t* tokens;

  JAX_TOPK_HOST_DEVICE uint32_t word(Word which, int64_t row) const {
    return settings[int(which)].first[row * settings[int(which)].stride];
  }
};

// With neither top-k nor top-p, a longer row is cut into pieces. For min-p, those need to be given
// its best logit; a NaN says that it is not known.
constexpr int32_t kMaxWholeRowToDivide = 1 << 14;

// For each row that is filtered on the grid. Saved programs hold it.
constexpr int64_t kGridFilterWorkspaceBytes = 400 << 10;
constexpr int64_t kMaxGridFilterRows = 65535;

// Shared memory holds the best entries, and a word for each piece of a row.
constexpr uint32_t kMaxTop = 128;
constexpr int32_t kMaxLogProbsRow = 1 << 21;

// `filtered` and `tokens` are both null.
struct LogProbsProblem : LogitsProblem {
  uint32_t num_top;  // From 1 to n.
  float* chosen;
  int32_t* rank;
  float* top;
  int32_t* top_tokens;
};

// Calls `function` with an unsigned integer as wide as a logit, and the words as a constant.
template <typename Function>
void with_kernel_types(const LogitsProblem& problem, Function function) {
  with_element_bits(problem.input.element_bytes, [&](auto bits) {
    using std::integral_constant;
    if (problem.words == kFilterWords)
      return function(bits, integral_constant<int, kFilterWords>{});
    if (problem.words == kDrawWords) return function(bits, integral_constant<int, kDrawWords>{});
    function(bits, integral_constant<int, kWideDrawWords>{});
  });
}

void launch_held_logits(Stream& stream, const LogitsProblem& problem, const DeviceLimits& device);
void launch_held_log_probs(Stream& stream, const LogProbsProblem& problem, bool has_ranked_rows,
                           const DeviceLimits& device);
void launch_logits(Stream& stream, LogitsProblem problem, const DeviceLimits& device);
// For a filter whose rows have only a temperature or, with a word for their best logit, min-p too.
void launch_divide(Stream& stream, LogitsProblem problem, const DeviceLimits& device);
// Unless `has_both_cuts`, no row may have both top-k and top-p.
void launch_grid_filter(Stream& stream, const LogitsProblem& problem, bool has_both_cuts,
                        const DeviceLimits& device);
void launch_log_probs(Stream& stream, const LogProbsProblem& problem, bool has_ranked_rows,
                      const DeviceLimits& device);
void launch_renormalising(Stream& stream, LogProbsProblem problem, const DeviceLimits& device);

}  // namespace jax_topk
