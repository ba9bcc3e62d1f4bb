// What emulator.py calls.
#include <string>

#include "ops/dispatch/dispatch.h"
#include "ops/logits/logits.h"
#include "ops/mask/mask.h"
#include "ops/merge/merge.h"
#include "ops/ranks/ranks.h"
#include "ops/reduce/reduce.h"
#include "ops/route/route.h"
#include "ops/top_k/plan.cuh"
#include "select/strata.h"

using namespace jax_topk;

namespace {

std::string json(const char* kernel, std::initializer_list<std::pair<const char*, int64_t>> sizes) {
  std::string text = std::string("{\"kernel\": \"") + kernel + '"';
  for (const auto& [name, size] : sizes) {
    text += std::string(", \"") + name + "\": " + std::to_string(size);
  }
  return text;
}

std::string describe(const NetworkPlan& plan) {
  return json("network", {{"list_registers", plan.list_registers},
                          {"list_lanes", plan.list_lanes},
                          {"row_lanes", plan.row_lanes},
                          {"by_vectors", plan.by_vectors}});
}

std::string describe(const LanePlan&) { return json("lane", {}); }

std::string describe(const TournamentPlan&) { return json("tournament", {}); }

std::string describe(const WholePlan& plan) {
  return json("whole", {{"lane_entries", plan.lane_entries}, {"row_lanes", plan.row_lanes}});
}

std::string describe(const ScreenedPlan& plan) {
  return json("screened", {{"lane_entries", plan.lane_entries},
                           {"list_lanes", plan.list_lanes},
                           {"row_lanes", plan.row_lanes}});
}

std::string describe(const ResidentPlan& plan) {
  return json("resident", {{"digit_bits", plan.digit_bits}});
}

std::string describe(const BestPlan&) { return json("best", {}); }

std::string describe(const TwoStagePlan&) { return json("two-stage", {}); }

std::string describe(const BlockPlan& plan) {
  return json("block", {{"sample_depth", plan.sampling.depth}, {"capacity", plan.sort.capacity}});
}

std::string describe(const GridPlan& plan) {
  if (plan.finish == Finish::kMarks) return json("marks", {{"sample_depth", plan.sample_depth}});
  if (plan.finish == Finish::kSlices) return json("slices", {{"sample_depth", plan.sample_depth}});
  return json("grid", {{"sample_depth", plan.sample_depth}, {"capacity", plan.sort.capacity}});
}

// What the plan's launches really ask for, as lists of blocks along x and y, threads, bytes of
// shared memory and blocks in a cluster.
std::string describe_launches(const TopKShape& shape, KernelFamily family,
                              const DeviceLimits& device) {
  std::vector<LaunchShape> launches;
  Stream stream(launches);
  launch_top_k(stream, TopKProblem{shape}, family, device);
  // More rows than a grid holds repeat the launches by the thousand, so each is then given once.
  const bool drops_repeats = shape.rows > 65535;
  std::string text;
  for (const LaunchShape& launch : launches) {
    std::string sizes = "[";
    for (const int64_t size : {int64_t{launch.grid.x}, int64_t{launch.grid.y},
                               int64_t{launch.threads}, int64_t{launch.shared_bytes}}) {
      sizes += std::to_string(size) + ", ";
    }
    sizes += std::to_string(launch.cluster_blocks) + ']';
    if (drops_repeats && text.find(sizes) != std::string::npos) continue;
    text += (text.empty() ? "[" : ", ") + sizes;
  }
  return text + ']';
}

TopKProblem whole_rows(const TopKShape& shape, ElementType type, bool largest,
                       const void* operand) {
  return {shape, make_codec(type, largest), operand};
}

Stream stream_watching(const TopKProblem& input, const DeviceLimits& device) {
  const int64_t rows = input.shared_rows.rows ? input.shared_rows.rows : input.rows;
  const auto* first = static_cast<const char*>(input.operand);
  return {device.shared_bytes, first, first + rows * input.row_bytes()};
}

}  // namespace

extern "C" {

// Null where there is no plan.
const char* describe_plan(const TopKShape* shape, const DeviceLimits* device, KernelFamily family) {
  static std::string text;
  const auto plan = plan_top_k(*shape, *device, family);
  if (!plan) return nullptr;
  text = std::visit([](const auto& chosen) { return describe(chosen); }, *plan);
  text += ", \"launches\": " + describe_launches(*shape, family, *device) + '}';
  return text.c_str();
}

// Returns an error, or null. `buffers` are TopKProblem's pointers, in order.
const char* emulate_top_k(const TopKShape* shape, const DeviceLimits* device, KernelFamily family,
                          ElementType type, bool largest, void** buffers, int64_t* bytes_read) {
  const TopKProblem problem{*shape,
                            make_codec(type, largest),
                            buffers[0],
                            static_cast<int32_t*>(buffers[1]),
                            static_cast<int32_t*>(buffers[2]),
                            buffers[3],
                            static_cast<int32_t*>(buffers[4]),
                            static_cast<unsigned char*>(buffers[5])};
  Stream stream = stream_watching(problem, *device);
  launch_top_k(stream, problem, family, *device);
  *bytes_read = stream.bytes_read();
  return stream.error();
}

// `buffers` are the two selections' values and indices, then the results.
const char* emulate_merge(const TopKShape* shape, const DeviceLimits* device, ElementType type,
                          bool largest, int32_t a_width, void** buffers) {
  const auto integers = [&](int i) { return static_cast<int32_t*>(buffers[i]); };
  MergeProblem problem{whole_rows(*shape, type, largest, nullptr),
                       {buffers[0], integers(1), a_width},
                       {buffers[2], integers(3), shape->n - a_width}};
  problem.result.values = buffers[4], problem.result.indices = integers(5);
  problem.result.workspace = static_cast<unsigned char*>(buffers[6]);
  Stream stream(device->shared_bytes, nullptr, nullptr);
  launch_merge(stream, problem, *device);
  return stream.error();
}

const char* emulate_max_over_ranks(int64_t outer, int64_t inner, int32_t ranks, ElementType type,
                                   const void* x, void* values, int32_t* winners) {
  Stream stream(48 << 10, nullptr, nullptr);
  launch_max_over_ranks(stream, {outer, inner, ranks, type, x, values, winners}, {2});
  return stream.error();
}

const char* emulate_group_slots(int32_t lists, uint32_t count, uint32_t rows,
                                const uint32_t* indices, uint32_t* starts, uint32_t* slots) {
  Stream stream(48 << 10, nullptr, nullptr);
  launch_group_slots(stream, {lists, count, rows, indices, starts, slots}, {8, 48 << 10, 1});
  return stream.error();
}

const char* emulate_top_k_mask(const TopKShape* shape, const DeviceLimits* device, ElementType type,
                               bool largest, const void* operand, const int32_t* ks,
                               const int32_t* starts, const int32_t* lengths, uint8_t* mask,
                               int64_t* bytes_read) {
  MaskProblem problem{whole_rows(*shape, type, largest, operand), ks, mask};
  problem.input.starts = starts, problem.input.lengths = lengths;
  Stream stream = stream_watching(problem.input, *device);
  launch_top_k_mask(stream, problem, *device);
  *bytes_read = stream.bytes_read();
  return stream.error();
}

const char* emulate_logits(const TopKShape* shape, const DeviceLimits* device, ElementType type,
                           const void* logits, const uint32_t* settings, int32_t words,
                           bool only_divides, bool has_both_cuts, float* filtered, int32_t* tokens,
                           unsigned char* grid_workspace, int64_t* bytes_read) {
  LogitsProblem problem{whole_rows(*shape, type, true, logits), type, words, {}, filtered, tokens};
  for (int i = 0; i < words; ++i) {
    bool varies = false;
    for (int64_t row = 1; row < shape->rows; ++row)
      varies |= settings[row * words + i] != settings[i];
    problem.settings[i] = {settings + i, uint32_t(varies * words)};
  }
  Stream stream = stream_watching(problem.input, *device);
  if (only_divides) {
    launch_divide(stream, problem, *device);
  } else if ((problem.input.workspace = grid_workspace)) {
    launch_grid_filter(stream, problem, has_both_cuts, *device);
  } else {
    launch_logits(stream, problem, *device);
  }
  *bytes_read = stream.bytes_read();
  return stream.error();
}

const char* emulate_log_probs(const TopKShape* shape, const DeviceLimits* device, ElementType type,
                              const void* logits, const uint32_t* settings, bool has_ranked_rows,
                              uint32_t num_top, float* chosen, int32_t* rank, float* top,
                              int32_t* top_tokens, int64_t* bytes_read) {
  LogProbsProblem problem{{whole_rows(*shape, type, true, logits), type, kLogProbsWords},
                          num_top,
                          chosen,
                          rank,
                          top,
                          top_tokens};
  for (int i = 0; i < kLogProbsWords; ++i) problem.settings[i] = {settings + i, kLogProbsWords};
  Stream stream = stream_watching(problem.input, *device);
  launch_log_probs(stream, problem, has_ranked_rows, *device);
  *bytes_read = stream.bytes_read();
  return stream.error();
}

const char* emulate_route(const RouteSettings* settings, const DeviceLimits* device, int32_t rows,
                          ElementType type, const void* logits, const float* bias, float* weights,
                          int32_t* chosen) {
  Stream stream(device->shared_bytes, nullptr, nullptr);
  launch_route(stream, {*settings, rows, type, logits, bias, 0, weights, chosen}, *device);
  return stream.error();
}

const char* emulate_dispatch(const DispatchProblem* problem) {
  Stream stream(48 << 10, nullptr, nullptr);
  launch_dispatch(stream, *problem, {2, 48 << 10, 1});
  return stream.error();
}

const char* emulate_reduce_gradients(const ReduceProblem* problem, const DeviceLimits* device) {
  Stream stream(device->shared_bytes, nullptr, nullptr);
  launch_reduce_gradients(stream, *problem, *device);
  return stream.error();
}

// Flags the vectors that a block would sample from an aligned row.
void flag_sampled_vectors(const TopKShape* shape, int threads, int depth, bool* flags) {
  const uint32_t vectors = shape->row_bytes() / kVectorBytes;
  const uint32_t count = SampleSize(vectors, shape->n, shape->k, threads, depth).vectors();
  for (uint32_t i = 0; i < count; ++i) flags[Strata(vectors, count, 0).draw(i)] = true;
}

void compute_keys(ElementType type, bool largest, uint32_t* bits, int64_t count) {
  const KeyCodec codec = make_codec(type, largest);
  for (uint32_t* value = bits; value < bits + count; ++value) {
    *value = bytes_of(type) == 2 ? codec.key<uint16_t>(*value) : codec.key<uint32_t>(*value);
  }
}
}
