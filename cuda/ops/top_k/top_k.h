// The host side of the top-k kernels.
#pragma once

#include "arch/stream.h"

#include "ops/top_k/plan.cuh"

namespace jax_topk {

void launch(Stream& stream, const TopKProblem& problem, const NetworkPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const ScreenedPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const ResidentPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const BestPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const BlockPlan& plan);
void launch(Stream& stream, const TopKProblem& problem, const GridPlan& plan);

inline void launch_top_k(Stream& stream, const TopKProblem& problem, const TopKPlan& plan) {
  // A grid has fewer than 2^31 blocks along x and 2^16 along y.
  const int64_t most_rows = std::holds_alternative<GridPlan>(plan) ? 65535 : 1 << 30;
  for (int64_t first = 0; first < problem.rows; first += most_rows) {
    const TopKProblem part = problem.slice(first, lesser(most_rows, problem.rows - first));
    std::visit([&](const auto& chosen) { launch(stream, part, chosen); }, plan);
  }
}

}  // namespace jax_topk
