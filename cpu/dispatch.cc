// A counting sort of the choices, and then a copy of each row's token.
#include "dispatch.h"

#include <algorithm>

namespace jax_topk {
namespace {

void place_choices(const CpuDispatchProblem& p, int64_t batch) {
  const int64_t count = p.tokens * p.choices;
  const int32_t* chosen = p.chosen + batch * count;
  int32_t *next_rows = p.next_rows + batch * p.experts, *slots = p.slots + batch * count;
  int32_t* row_experts = p.row_experts + batch * p.capacity;
  int32_t* row_sources = p.row_sources + batch * p.capacity;
  const auto is_expert = [&](int32_t expert) { return expert >= 0 && expert < p.experts; };

  std::fill_n(next_rows, p.experts, 0);
  for (int64_t i = 0; i < count; ++i) {
    if (is_expert(chosen[i])) ++next_rows[chosen[i]];
  }
  int64_t used = 0;
  for (int64_t expert = 0; expert < p.experts; ++expert) {
    const int64_t size = min<int64_t>(next_rows[expert], p.capacity - used);
    p.group_sizes[batch * p.experts + expert] = size;
    next_rows[expert] = used;
    used += size;
  }
  for (int64_t i = 0; i < count; ++i) {
    const int32_t expert = chosen[i];
    slots[i] = is_expert(expert) && next_rows[expert] < p.capacity ? next_rows[expert]++ : -1;
    if (slots[i] >= 0) row_experts[slots[i]] = expert, row_sources[slots[i]] = i;
  }
  std::fill(row_experts + used, row_experts + p.capacity, -1);
  std::fill(row_sources + used, row_sources + p.capacity, -1);
}

// `row` counts through all the batches.
void copy_token(const CpuDispatchProblem& p, int64_t row) {
  std::byte* target = p.rows + row * p.row_bytes;
  if (const int32_t source = p.row_sources[row]; source >= 0) {
    const int64_t token = row / p.capacity * p.tokens + source / p.choices;
    std::copy_n(p.x + token * p.row_bytes, p.row_bytes, target);
  } else {
    std::fill_n(target, p.row_bytes, std::byte{0});
  }
}

}  // namespace

void cpu_dispatch(const CpuDispatchProblem& p, const Workers& workers) {
  const int64_t placing_cost = 1 + p.tokens * p.choices + p.experts + p.capacity;
  workers.for_each_row(p.batches, placing_cost, [&](int64_t first, int64_t end) {
    for (int64_t batch = first; batch < end; ++batch) place_choices(p, batch);
  });
  if (p.row_bytes == 0) return;
  workers.for_each_row(p.batches * p.capacity, 1 + p.row_bytes / 4,
                       [&](int64_t first, int64_t end) {
                         for (int64_t row = first; row < end; ++row) copy_token(p, row);
                       });
}

}  // namespace jax_topk
