// Instructions of sm_90a: transaction barriers, asynchronous copies and conversions.
// Shared memory is named by its 32-bit addresses.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "arch/instructions.cuh"

namespace jax_topk {

// Elements are handled as bits, so these only name their types.
struct Bfloat16;
struct Float16;
struct TensorFloat32;  // float32, of which a product takes the high 19 bits.

JAX_TOPK_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A whole warpgroup calls these, to move registers between the roles of a block.
template <int kRegisters>
JAX_TOPK_DEVICE void release_registers_down_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
JAX_TOPK_DEVICE void claim_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The copy engine and the tensor cores see ordinary writes to shared memory only after this.
JAX_TOPK_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

JAX_TOPK_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// `number` is from 1 to 15.
JAX_TOPK_DEVICE void sync_warpgroup(uint32_t number) {
  asm volatile("bar.sync %0, 128;" ::"r"(number) : "memory");
}

// A barrier at which one warpgroup waits until another has arrived.
JAX_TOPK_DEVICE void wait_for_warpgroup(uint32_t number) {
  asm volatile("bar.sync %0, 256;" ::"r"(number) : "memory");
}

JAX_TOPK_DEVICE void let_warpgroup_go(uint32_t number) {
  asm volatile("bar.arrive %0, 256;" ::"r"(number) : "memory");
}

// True in one lane, the same each time. The compiler then knows that one thread takes the branch.
JAX_TOPK_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

struct Barrier {
  uint32_t address;

  JAX_TOPK_DEVICE void init(uint32_t arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  JAX_TOPK_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // At this barrier's twin in a block of the cluster.
  JAX_TOPK_DEVICE void arrive_in(uint32_t block) const {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  JAX_TOPK_DEVICE void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's calls of `copy_vector` have finished. Like CUTLASS and Triton, we
  // let the tensor cores read such copies with no further fence.
  JAX_TOPK_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  JAX_TOPK_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// 16 bytes, asynchronously. Where not `is_live`, it writes zeros and reads nothing.
JAX_TOPK_DEVICE void copy_vector(uint32_t to, uint64_t from, bool is_live) {
  asm volatile(
      "{ .reg .pred skips; setp.eq.b32 skips, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, skips; }" ::"r"(to),
      "l"(from), "r"(+is_live)
      : "memory");
}

JAX_TOPK_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

JAX_TOPK_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

JAX_TOPK_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// `corner` is a box's first element in a four-dimensional tensor, innermost axis first.
JAX_TOPK_DEVICE void load_box(uint32_t to, const CUtensorMap& map, int4 corner, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(done.address)
      : "memory");
}

// To the same place, and the same barrier, in both blocks of a cluster of two.
JAX_TOPK_DEVICE void load_box_for_both(uint32_t to, const CUtensorMap& map, int4 corner,
                                       Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(done.address),
      "h"(uint16_t{0b11})
      : "memory");
}

JAX_TOPK_DEVICE void store_box(const CUtensorMap& map, int4 corner, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(from)
      : "memory");
}

// The L2 cache drops these lines first.
JAX_TOPK_DEVICE void stream_box(const CUtensorMap& map, int4 corner, uint32_t from) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4}], [%5], policy; cp.async.bulk.commit_group;}" ::"l"(&map),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(from)
      : "memory");
}

// Until all of this thread's boxes but the last `kPending` have left shared memory.
template <int kPending>
JAX_TOPK_DEVICE void wait_for_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8m + c gives the address for column c of matrix m.
JAX_TOPK_DEVICE void store_transposed(uint32_t column, uint4 words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(column),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

JAX_TOPK_DEVICE void store_pair(uint32_t address, int32_t first, int32_t second) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}

// Unlike __byte_perm, a selector's top bit fills the byte with that byte's sign.
JAX_TOPK_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

JAX_TOPK_DEVICE uint32_t multiply_bfloat16_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

JAX_TOPK_DEVICE uint32_t e4m3_pair_to_float16(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

template <typename Element>
JAX_TOPK_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename Element>
JAX_TOPK_DEVICE float2 widen_pair(uint32_t pair) {
  if constexpr (std::is_same_v<Element, Float16>) {
    return {float16_to_float(pair), float16_to_float(pair >> 16)};
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

JAX_TOPK_DEVICE float min_keeping_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

JAX_TOPK_DEVICE float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace jax_topk
