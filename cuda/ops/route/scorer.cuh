// A router's scores, and their keys.
#pragma once

#include "arch/floats.cuh"
#include "ops/route/route.h"

namespace jax_topk {

constexpr uint32_t kOutKey = ~0u;  // For experts of a group that lost, and places past the last.
constexpr uint32_t kNanKey = kOutKey - 1;

// No score is -0, with or without a bias, so equal scores have equal keys.
JAX_TOPK_DEVICE uint32_t key_of_score(float score) {
  return score == score ? key_of_float(score) : kNanKey;
}

// Below this, softplus is the exponential, and soon underflows.
constexpr float kLowLogit = -20;

JAX_TOPK_DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

struct Scorer {
  RouterScore kind;
  float most = 0, sum = 1;  // Of a softmax.

  // Calls `use(score)` with the function from a logit to its score, so that loops need no branch.
  template <typename Use>
  JAX_TOPK_DEVICE void with_function(Use use) const {
    if (kind == RouterScore::kSoftmax) {
      use([&, share = 1 / sum](float logit) { return quick_exp(logit - most) * share; });
    } else if (kind == RouterScore::kSigmoid) {
      use([](float logit) { return quick_reciprocal(1 + quick_exp(-logit)); });
    } else if (kind == RouterScore::kIdentity) {
      use([](float logit) { return logit + 0.0f; });  // Turns -0 into +0.
    } else {
      use([](float logit) {
        return logit < kLowLogit ? quick_exp(0.5f * logit) : sqrtf(softplus(logit));
      });
    }
  }

  JAX_TOPK_DEVICE float score(float logit) const {
    float result;
    with_function([&](auto function) { result = function(logit); });
    return result;
  }

  // Up to a constant. It stays finite where the score underflows. Not for kIdentity.
  JAX_TOPK_DEVICE float log_score(float logit) const {
    if (kind == RouterScore::kSoftmax) return logit;
    if (kind == RouterScore::kSigmoid) return -softplus(-logit);
    return 0.5f * (logit < kLowLogit ? logit : logf(softplus(logit)));
  }
};

}  // namespace jax_topk
