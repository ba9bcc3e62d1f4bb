// Sixteen bytes of a row, in registers.
#pragma once

#include "arch/instructions.cuh"

namespace jax_topk {

template <typename Bits>
struct Vector {
  static constexpr int kLength = kVectorBytes / sizeof(Bits);
  uint32_t words[4];

  JAX_TOPK_DEVICE static Vector of(uint4 loaded) {
    return {{loaded.x, loaded.y, loaded.z, loaded.w}};
  }

  // `place` must be known at compile time, or the vector moves to local memory.
  JAX_TOPK_DEVICE uint32_t operator[](int place) const {
    if constexpr (sizeof(Bits) == 4) {
      return words[place];
    } else {
      return place % 2 ? words[place / 2] >> 16 : words[place / 2] & 0xFFFF;
    }
  }
};

// Neighbouring elements that move in as few loads or stores as there can be.
template <typename T, int kLength>
struct alignas(min<size_t>(kVectorBytes, kLength * sizeof(T))) Pack {
  T elements[kLength];

  JAX_TOPK_DEVICE static Pack of(T value) {
    Pack pack;
#pragma unroll
    for (T& element : pack.elements) element = value;
    return pack;
  }

  JAX_TOPK_DEVICE static bool is_aligned(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(Pack) == 0;
  }

  // Writes the first `count` elements. `is_aligned` comes from outside a loop of stores.
  JAX_TOPK_DEVICE void store(T* address, bool is_aligned, int count = kLength) const {
    if (is_aligned && count >= kLength) {
      *reinterpret_cast<Pack*>(address) = *this;
    } else {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (i < count) address[i] = elements[i];
      }
    }
  }
};

JAX_TOPK_DEVICE bool is_vector_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

// Entries from `first` on. Those from `length` on are not read, and come back as `filler`.
template <typename Bits>
JAX_TOPK_DEVICE Vector<Bits> load_clipped(const Bits* entries, int first, int length,
                                          uint32_t filler) {
  constexpr int kLength = Vector<Bits>::kLength, kPerWord = kLength / 4;
  if (is_vector_aligned(entries) && first + kLength <= length) {
    return Vector<Bits>::of(__ldg(reinterpret_cast<const uint4*>(entries + first)));
  }
  Vector<Bits> vector{};
#pragma unroll
  for (int place = 0; place < kLength; ++place) {
    const uint32_t bits = first + place < length ? __ldg(entries + first + place) : filler;
    vector.words[place / kPerWord] |= bits << (16 * (place % kPerWord));
  }
  return vector;
}

// `kCount` whole vectors of 16-bit entries, `stride` entries apart, from any address. All the loads
// are under way before one is needed, which is not so with `load_clipped`. `stride` is even.
template <int kCount>
JAX_TOPK_DEVICE void load_unaligned(const uint16_t* entries, int stride,
                                    Vector<uint16_t> (&vectors)[kCount]) {
  const bool is_odd = reinterpret_cast<uintptr_t>(entries) % 4 != 0;
  const auto* words = reinterpret_cast<const uint32_t*>(entries + is_odd);
#pragma unroll
  for (Vector<uint16_t>& vector : vectors) {
    const uint32_t loaded[] = {is_odd ? __ldg(entries) : 0u, __ldg(words), __ldg(words + 1),
                               __ldg(words + 2), is_odd ? __ldg(entries + 7) : __ldg(words + 3)};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      vector.words[i] = __byte_perm(loaded[i], loaded[i + 1],
                                    !is_odd ? 0x7654
                                    : i     ? 0x5432
                                            : 0x5410);
    entries += stride, words += stride / 2;
  }
}

}  // namespace jax_topk
