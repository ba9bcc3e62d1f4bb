#pragma once

#include <cstdint>  // For __GLIBC__ too.
#include <cstring>

// One copy for each width of vector, chosen when the library is loaded.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define JAX_TOPK_VECTORISED \
  __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define JAX_TOPK_VECTORISED
#endif

namespace jax_topk {

constexpr int kVector = 16;  // Words in the widest.

template <typename To, typename From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

// The compiler does not vectorise a choice between floats that may trap.
inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  return no ^ (-uint32_t{condition} & (yes ^ no));
}

}  // namespace jax_topk
