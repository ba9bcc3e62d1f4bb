#pragma once

#include <cstdint>  // For __GLIBC__.

// One copy for each width of vector, chosen when the library is loaded.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define JAX_TOPK_VECTORISED \
  __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define JAX_TOPK_VECTORISED
#endif

namespace jax_topk {

constexpr int kVector = 16;  // Words in the widest.

}  // namespace jax_topk
