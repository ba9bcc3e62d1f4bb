// The tuned numbers of the CPU's kernels.
#pragma once

#include <cstdint>

namespace jax_topk {

// Entries in each sampled group. More gives a tighter first bound, and takes longer to read.
constexpr int kMaxSampleDepth = 32;
// Up to here, comparing all pairs beats a sort, whose branches cannot be predicted.
constexpr int kMaxCounted = 32;
// Up to here, filling vectors for that takes longer than comparing without them.
constexpr int kMaxInserted = 6;
// Selections take this many rows side by side. Longer rows gain only with AVX2.
constexpr int kLanes = 32, kMaxRowInALane = 64, kMaxKInALane = 32;
// A mask selects as top_k does from rows so many times its k, and bisects the keys of the rest.
constexpr int kMinRowOverMarkedFew = 16;
// Past this n × k, that is also quicker than taking rows side by side.
constexpr int kMaxMaskStepsInALane = 640;
// Repeated items, or an order that defeats the choice of pivots, waste at most this many passes.
constexpr int kMaxUnevenPartitions = 8;
// Less work than this is not worth handing to another thread, or splitting a row for.
constexpr int64_t kTaskEntries = 1 << 16, kPartEntries = 1 << 18;
// Sorting an item costs about as much as reading this many entries.
constexpr int64_t kSortingCost = 16;
// Columns whose ranks are read side by side. More would not stay in the first cache.
constexpr int kRanksTile = 512;
// Fewer fill no vector, and are read one by one.
constexpr int kMinAdjacentColumns = 16;
// With up to so many ranks, what does not fill a tile is quicker in registers, a few at a time.
constexpr int kMaxRanksInRegisters = 64;
// So many short rows of logits go side by side. jax_topk/_select/tuning.py knows their length.
constexpr int kRowsAbreast = 64, kMaxRowAbreast = 96;
// log_probs notes which run of a longer row holds the best entry, and searches only that.
constexpr int kRankedRun = 1024;
// Of the many that a search multiplies by a few. They stay in the cache for all of those.
constexpr int kVectorsInABlock = 32;

}  // namespace jax_topk
