// A search's products where one side has only a few vectors. The other is read once, where it lies.
#include "products.h"

#include <algorithm>

#include "score.h"
#include "tuning.h"
#include "vectorised.h"

namespace jax_topk {
namespace {

constexpr int kParts = kProductLanes / 2;

// What is left of each sum when its lanes are folded once. Folding many at a time fills vectors.
using Parts = float[kVectorsInABlock * kParts];

// The last step ends where the vectors do, and leaves out what it reads again.
template <int kFew, typename BitsAt>
void sum_in_lanes(const float* few, int64_t depth, BitsAt bits_at, Parts* parts, int vector) {
  float sums[kFew][kProductLanes];  // To clear them would take as long as a short sum.
  const auto step = [&](int64_t first, int repeated, bool is_first) {
#pragma omp simd
    for (int lane = 0; lane < kProductLanes; ++lane) {
      const uint32_t is_new = -uint32_t{lane >= repeated};
      const float entry = bit_cast<float>(bits_at(first + lane) & is_new);
#pragma GCC unroll 4
      for (int i = 0; i < kFew; ++i) {
        const uint32_t other = bit_cast<uint32_t>(few[i * depth + first + lane]);
        sums[i][lane] = entry * bit_cast<float>(other & is_new) + (is_first ? 0 : sums[i][lane]);
      }
    }
  };
  step(0, 0, true);
  int64_t first = kProductLanes;
  for (; first + kProductLanes <= depth; first += kProductLanes) step(first, 0, false);
  if (first < depth) step(depth - kProductLanes, first + kProductLanes - depth, false);
  for (int i = 0; i < kFew; ++i) {
#pragma omp simd
    for (int lane = 0; lane < kParts; ++lane)
      parts[i][vector * kParts + lane] = sums[i][lane] + sums[i][kParts + lane];
  }
}

template <int kCount>
void write_sums(const float (&parts)[kCount], int count, float* products, int64_t stride) {
  if constexpr (kCount > kVectorsInABlock) {
    alignas(64) float fewer[kCount / 2];
#pragma omp simd
    for (int i = 0; i < kCount / 2; ++i) fewer[i] = parts[2 * i] + parts[2 * i + 1];
    write_sums(fewer, count, products, stride);
  } else {
    uint32_t bits[kCount];
#pragma omp simd
    for (int i = 0; i < kCount; ++i) bits[i] = bit_cast<Score>(parts[i]);
    if (stride == 1) return void(std::memcpy(products, bits, count * sizeof(float)));
    for (int i = 0; i < count; ++i) products[i * stride] = bit_cast<float>(bits[i]);
  }
}

// Of `kFew` vectors from `first_few` on, and `count` from `first` on.
template <int kFew>
void multiply(const ProductsProblem& problem, int64_t entry, int64_t first_few, int64_t first,
              int count) {
  const int64_t depth = problem.many.n;
  const float* few = problem.few + (entry * problem.few_count + first_few) * depth;
  alignas(64) Parts parts[kFew];
  for (Parts& own : parts) std::fill(own + count * kParts, std::end(own), 0);
  with_logits(problem.many, entry * problem.many_stride + problem.first + first, [&](auto bits_at) {
    for (int vector = 0; vector < count; ++vector) {
      const auto own = [=](int64_t i) { return bits_at(vector * depth + i); };
      sum_in_lanes<kFew>(few, depth, own, parts, vector);
    }
  });
  const int64_t few_stride = problem.many_go_down ? 1 : problem.count;
  const int64_t stride = problem.many_go_down ? problem.few_count : 1;
  float* products = problem.products + entry * problem.few_count * problem.count + first * stride;
  for (int i = 0; i < kFew; ++i)
    write_sums(parts[i], count, products + (first_few + i) * few_stride, stride);
}

JAX_TOPK_VECTORISED void multiply_block(const ProductsProblem& problem, int64_t entry,
                                        int64_t first) {
  const int count = min<int64_t>(kVectorsInABlock, problem.count - first);
  int64_t few = 0;
  for (; few + 4 <= problem.few_count; few += 4) multiply<4>(problem, entry, few, first, count);
  for (; few + 2 <= problem.few_count; few += 2) multiply<2>(problem, entry, few, first, count);
  if (few < problem.few_count) multiply<1>(problem, entry, few, first, count);
}

}  // namespace

void cpu_products(const ProductsProblem& problem, const Workers& workers) {
  const int64_t blocks = ceil_div<int64_t>(problem.count, kVectorsInABlock);
  workers.for_each_row(problem.stack * blocks, int64_t{kVectorsInABlock} * problem.many.n,
                       [&](int64_t first, int64_t end) {
                         for (int64_t block = first; block < end; ++block)
                           multiply_block(problem, block / blocks,
                                          block % blocks * kVectorsInABlock);
                       });
}

}  // namespace jax_topk
