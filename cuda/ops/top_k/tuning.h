// The tuned numbers of the launch plans, measured on an H100. benchmarks/sweep.py shows what a
// change does.
#pragma once

namespace jax_topk {

struct Tuning {
  // Resident threads of the long-row kernels, which use 64 registers each.
  static constexpr int kThreadsPerMultiprocessor = 1024;
  // With no more lanes than this at work, latency counts, and rows are spread as thin as they go.
  static constexpr int kIdleLanesPerMultiprocessor = 256;

  // Entries per lane of the network. More means fewer merges across lanes, but fewer warps.
  static constexpr int kNetworkLaneEntries = 128;
  // The network's cost grows with k and is paid by every entry; the other kernels' is not. It
  // keeps these shapes, and those where the winners are a good part of a short row.
  static constexpr int kNetworkMostN = 256;
  static constexpr int kNetworkMostKByIndex = 64;
  static constexpr int kNetworkMostKOf16Bits = 32;
  static constexpr int kNetworkMostNOf16Bits = 4096;
  static constexpr int kNetworkEntriesPerWinner = 4;
  // Screening pays only past the shortest rows, and compares all pairs of survivors.
  static constexpr int kScreenedLeastN = 33;
  static constexpr int kScreenedMostK = 48;

  // Keys in registers cost more for each entry than a filter does, but less for each row and each
  // winner. So they take short rows, rows with this share of winners, and small problems.
  static constexpr int kResidentMostN = 8192;
  static constexpr int kResidentMostNOf16Bits = 4096;
  static constexpr int kResidentEntriesPerWinner = 16;
  static constexpr int kResidentEntriesPerMultiprocessor = 16 << 10;
  static constexpr int kResidentClusterShare = 8192;
  // Wide digits save a round, if the block is large enough to clear and sum their bins quickly.
  static constexpr int kNarrowDigitBits = 8, kWideDigitBits = 11, kMostNOfNarrowDigits = 4096;

  // Row bytes per thread when rows are plenty. More spreads a block's fixed costs further.
  static constexpr int kBytesPerThread = 256, kMostThreadsWhenBusy = 256;
  // With threads to spare, a row takes this many even if each has little to read.
  static constexpr int kLeastBytesPerThread = 128, kLeastIdleThreads = 128, kUsualIdleThreads = 512;
  static constexpr int kBytesPerThreadOfLargestBlock = 1024;
  static constexpr int kWinnersPerThread = 8;
  // Twice the threads pay where there is this much to read for each winner.
  static constexpr int kBytesPerWinnerToDouble = 64;
  // A cluster's block should have this much to read, or joining it costs more than it saves. Its
  // leader orders the winners alone, so they must be few.
  static constexpr int kLeastClusterShareBytes = 16 << 10, kClusterEntriesPerWinner = 16;
  // Past this much per block, with multiprocessors idle, three launches beat one.
  static constexpr int kMostClusterShareBytes = 512 << 10;
  static constexpr int kMostSampleDepth = 8;
  // What a candidate costs, in sampled entries.
  static constexpr float kCandidateCost = 4;
  static constexpr int kMostWinnersInGridFinish = 4096;

  // For the kernels that cut a row. More candidates would leave too little L1 for loads in flight.
  static constexpr int kCutCandidatesPerThread = 16;
  static constexpr int kCutLeastBytesPerThread = 64;
  // Every block of a cluster reads every other's bins, so more blocks must each have much to read.
  static constexpr int kCutUsualClusterBlocks = 8, kCutLargeShareBytes = 128 << 10;
  static constexpr int kCutEntriesPerSample = 32;

  // Sorting a dispatch's choices in chunks costs a launch, and each chunk a row of counts.
  static constexpr unsigned kLeastChoicesToChunk = 24 << 10, kLeastChunkChoices = 2048;
};

}  // namespace jax_topk
