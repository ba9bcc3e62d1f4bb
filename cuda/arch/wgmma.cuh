// Hopper's asynchronous products, which the four warps of a warpgroup make together.
//
// One instruction multiplies 64 x 16 by 16 x n. Warp w gets rows 16w to 16w + 15. Of those, lane
// 4r + c has columns 8j + 2c and 8j + 2c + 1: of row r in sums 4j and 4j + 1, and of row r + 8 in
// sums 4j + 2 and 4j + 3.
#pragma once

#include "arch/hopper.cuh"

// For a large lambda round these products. Were it called, the assembler would wait for each.
#define JAX_TOPK_INLINED __attribute__((always_inline))

namespace jax_topk {

constexpr int kProductDepth = 16, kProductColumnStep = 8, kMaxProductColumns = 144;

using Sums = float[kMaxProductColumns / 2];

// An operand in shared memory, in swizzled rows of 128 bytes. It is "across" if those rows run
// across the summed axis; then 64 of them make a panel, and the next 64 columns follow it.
template <bool kAcross>
struct SharedOperand {
  uint64_t descriptor;

  JAX_TOPK_DEVICE explicit SharedOperand(uint32_t address)
      : descriptor(kSwizzle128 | kEightRows | (kNextPanel | (address & 0x3FFFF) >> 4)) {}

  // For the product that many further along the summed axis.
  JAX_TOPK_DEVICE SharedOperand slice(int number) const {
    SharedOperand moved = *this;
    moved.descriptor += number * kProductDepth * (kAcross ? 128 : 2) >> 4;
    return moved;
  }

 private:
  static constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 >> 4} << 32;
  static constexpr uint32_t kNextPanel = 64 * 128 >> 4 << 16;
};

JAX_TOPK_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

JAX_TOPK_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
JAX_TOPK_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of `sums` to before the wait for them.
JAX_TOPK_DEVICE void pin(Sums& sums) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The instruction's text names its width and each of its registers, so only macros can write it.
#define JAX_TOPK_SUMS_8 "%0, %1, %2, %3"
#define JAX_TOPK_SUMS_16 JAX_TOPK_SUMS_8 ", %4, %5, %6, %7"
#define JAX_TOPK_SUMS_24 JAX_TOPK_SUMS_16 ", %8, %9, %10, %11"
#define JAX_TOPK_SUMS_32 JAX_TOPK_SUMS_24 ", %12, %13, %14, %15"
#define JAX_TOPK_SUMS_40 JAX_TOPK_SUMS_32 ", %16, %17, %18, %19"
#define JAX_TOPK_SUMS_48 JAX_TOPK_SUMS_40 ", %20, %21, %22, %23"
#define JAX_TOPK_SUMS_56 JAX_TOPK_SUMS_48 ", %24, %25, %26, %27"
#define JAX_TOPK_SUMS_64 JAX_TOPK_SUMS_56 ", %28, %29, %30, %31"
#define JAX_TOPK_SUMS_72 JAX_TOPK_SUMS_64 ", %32, %33, %34, %35"
#define JAX_TOPK_SUMS_80 JAX_TOPK_SUMS_72 ", %36, %37, %38, %39"
#define JAX_TOPK_SUMS_88 JAX_TOPK_SUMS_80 ", %40, %41, %42, %43"
#define JAX_TOPK_SUMS_96 JAX_TOPK_SUMS_88 ", %44, %45, %46, %47"
#define JAX_TOPK_SUMS_104 JAX_TOPK_SUMS_96 ", %48, %49, %50, %51"
#define JAX_TOPK_SUMS_112 JAX_TOPK_SUMS_104 ", %52, %53, %54, %55"
#define JAX_TOPK_SUMS_120 JAX_TOPK_SUMS_112 ", %56, %57, %58, %59"
#define JAX_TOPK_SUMS_128 JAX_TOPK_SUMS_120 ", %60, %61, %62, %63"
#define JAX_TOPK_SUMS_136 JAX_TOPK_SUMS_128 ", %64, %65, %66, %67"
#define JAX_TOPK_SUMS_144 JAX_TOPK_SUMS_136 ", %68, %69, %70, %71"
#define JAX_TOPK_EACH_WIDTH(use, ...)                                                         \
  use(8, __VA_ARGS__) use(16, __VA_ARGS__) use(24, __VA_ARGS__) use(32, __VA_ARGS__)          \
      use(40, __VA_ARGS__) use(48, __VA_ARGS__) use(56, __VA_ARGS__) use(64, __VA_ARGS__)     \
          use(72, __VA_ARGS__) use(80, __VA_ARGS__) use(88, __VA_ARGS__) use(96, __VA_ARGS__) \
              use(104, __VA_ARGS__) use(112, __VA_ARGS__) use(120, __VA_ARGS__)               \
                  use(128, __VA_ARGS__) use(136, __VA_ARGS__) use(144, __VA_ARGS__)
#define JAX_TOPK_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define JAX_TOPK_12(i) JAX_TOPK_4(i), JAX_TOPK_4(i + 4), JAX_TOPK_4(i + 8)
#define JAX_TOPK_36(i) JAX_TOPK_12(i), JAX_TOPK_12(i + 12), JAX_TOPK_12(i + 24)
#define JAX_TOPK_WGMMA(n, form, rest, ...)                                                         \
  if constexpr (kColumns == n) {                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n form " {" JAX_TOPK_SUMS_##n "}, " rest ";" \
                 : JAX_TOPK_36(0), JAX_TOPK_36(36)                                                 \
                 : "l"(right.descriptor), __VA_ARGS__);                                            \
  }
#define JAX_TOPK_FROM_SHARED(form)                                                               \
  JAX_TOPK_EACH_WIDTH(JAX_TOPK_WGMMA, form, "%73, %72, 1, 1, 1, %74, %75", "l"(left.descriptor), \
                      "n"(+kLeftAcross), "n"(+kRightAcross))

// Starts adding a product of `kColumns` columns to their sums.
template <typename Element, int kColumns, bool kLeftAcross, bool kRightAcross>
JAX_TOPK_DEVICE void start_product(Sums& sums, SharedOperand<kLeftAcross> left,
                                   SharedOperand<kRightAcross> right) {
  if constexpr (std::is_same_v<Element, TensorFloat32>) {  // As many bytes deep.
    static_assert(!kLeftAcross && !kRightAcross);
    JAX_TOPK_EACH_WIDTH(JAX_TOPK_WGMMA, "k8.f32.tf32.tf32", "%73, %72, 1, 1, 1",
                        "l"(left.descriptor))
  } else if constexpr (std::is_same_v<Element, Float16>) {
    JAX_TOPK_FROM_SHARED("k16.f32.f16.f16")
  } else {
    JAX_TOPK_FROM_SHARED("k16.f32.bf16.bf16")
  }
}

// The left operand is bfloat16 in registers, in pairs that lie as the first four pairs of sums do.
template <int kColumns>
JAX_TOPK_DEVICE void start_product(Sums& sums, const uint32_t (&left)[4],
                                   SharedOperand<false> right) {
  JAX_TOPK_EACH_WIDTH(JAX_TOPK_WGMMA, "k16.f32.bf16.bf16", "{%73, %74, %75, %76}, %72, 1, 1, 1, 0",
                      "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]))
}

// Calls `use` with `columns` as a constant, rounded up to a multiple of `kStep`.
template <int kStep, int kLow = 1, int kHigh = kMaxProductColumns / kStep, typename Use>
JAX_TOPK_DEVICE void with_constant_columns(int columns, Use use) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  if constexpr (kLow == kHigh) {
    use(std::integral_constant<int, kLow * kStep>{});
  } else if (columns <= kMiddle * kStep) {
    with_constant_columns<kStep, kLow, kMiddle>(columns, use);
  } else {
    with_constant_columns<kStep, kMiddle + 1, kHigh>(columns, use);
  }
}

}  // namespace jax_topk
