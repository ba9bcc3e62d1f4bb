// The host side of filter_logits and sample, and their tuned numbers.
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

struct LogitsTuning : CandidatesTuning {
  // A row gets a block for each so many that it lists. Fewer leaves a misled sample more room.
  int nucleus_candidates_per_block = 5461;
  // Comparing all pairs costs each entry n steps, and a block's search about this many. With fewer
  // entries for each lane, more lanes repeat a row's fixed work.
  int short_max_n = 96, short_lane_entries = 10;
};

constexpr TuningRow<LogitsTuning> kLogitsTuning[] = {{90}};  // Measured on an H100.

// The first words of a row's settings. A draw has a NoiseSource after them.
struct Request {
  float temperature;
  int32_t top_k;
  float top_p, min_p;
};

struct NoiseSource {
  uint32_t key[2];
  uint32_t row;  // Among those that share the key.
};

constexpr int kFilterWords = sizeof(Request) / 4;
constexpr int kDrawWords = kFilterWords + sizeof(NoiseSource) / 4;
// One more word, how many rows share the key, asks for jax_high_dynamic_range_gumbel's noise.
constexpr int kWideDrawWords = kDrawWords + 1;

struct LogitsProblem {
  TopKProblem input;  // Its k is n, and it has no results.
  ElementType type;
  const uint32_t* settings;
  int32_t words;    // Of settings, for each row.
  float* filtered;  // One of these two is null.
  int32_t* tokens;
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

void launch_short_logits(Stream& stream, const LogitsProblem& problem, const DeviceLimits& device);
void launch_logits(Stream& stream, LogitsProblem problem, const DeviceLimits& device);

}  // namespace jax_topk
