// The FFI handlers of dispatch and its counting sort.
#pragma once

#include "arch/ffi.h"
#include "ops/dispatch/dispatch.h"

namespace jax_topk {

template <typename Buffer>
uint32_t* words(const Buffer& buffer) {
  return static_cast<uint32_t*>(buffer.untyped_data());
}

inline ffi::Error run_group_slots(cudaStream_t handle, ffi::BufferR2<ffi::S32> indices,
                                  ffi::ResultBufferR2<ffi::S32> starts,
                                  ffi::ResultBufferR2<ffi::S32> slots) {
  const int64_t lists = indices.dimensions()[0];
  if (starts->dimensions()[0] != lists || last_dimension(*starts) < 1 ||
      slots->element_count() != indices.element_count()) {
    return mismatch("group_slots");
  }
  if (lists == 0) return ffi::Error::Success();
  const uint32_t count = last_dimension(indices), rows = last_dimension(*starts) - 1;
  const SlotsProblem problem{lists, count, rows, words(indices), words(*starts), words(*slots)};
  return on_device(handle, launch_group_slots, problem);
}

// The shapes are in dispatch.h. The workspace is int32, and holds its last three arrays.
inline ffi::Error run_dispatch(cudaStream_t handle, ffi::AnyBuffer x,
                               ffi::BufferR3<ffi::S32> chosen, ffi::Result<ffi::AnyBuffer> rows,
                               ffi::ResultBufferR2<ffi::S32> group_sizes,
                               ffi::ResultBufferR3<ffi::S32> slots,
                               ffi::ResultBufferR2<ffi::S32> row_experts,
                               ffi::ResultBufferR2<ffi::S32> row_sources,
                               ffi::ResultBufferR2<ffi::S32> workspace) {
  const size_t batches = chosen.dimensions()[0], tokens = chosen.dimensions()[1],
               choices = chosen.dimensions()[2];
  if (batches == 0) return ffi::Error::Success();
  const size_t experts = last_dimension(*group_sizes), capacity = last_dimension(*row_experts);
  const size_t row_bytes = last_dimension(x) * ffi::ByteWidth(x.element_type());
  if (tokens * choices > INT32_MAX || x.size_bytes() != batches * tokens * row_bytes ||
      rows->size_bytes() != batches * capacity * row_bytes ||
      slots->element_count() != chosen.element_count() ||
      group_sizes->element_count() != batches * experts ||
      row_experts->element_count() != batches * capacity ||
      row_sources->element_count() != batches * capacity ||
      workspace->element_count() !=
          batches * ((experts + 1) * (1 + max_dispatch_chunks(experts)) + tokens * choices)) {
    return mismatch("dispatch");
  }
  DispatchProblem p{static_cast<int64_t>(batches)};
  p.tokens = tokens, p.choices = choices, p.experts = experts, p.capacity = capacity;
  p.row_bytes = row_bytes, p.x = x.untyped_data(), p.chosen = words(chosen);
  p.rows = rows->untyped_data(), p.group_sizes = group_sizes->typed_data();
  p.slots = slots->typed_data(), p.row_experts = row_experts->typed_data();
  p.row_sources = row_sources->typed_data(), p.starts = words(*workspace);
  p.places = p.starts + batches * (experts + 1);
  p.chunk_starts = p.places + batches * tokens * choices;
  return on_device(handle, launch_dispatch, p);
}

JAX_TOPK_HANDLER(kGroupSlots, run_group_slots);
JAX_TOPK_HANDLER(kDispatch, run_dispatch);

}  // namespace jax_topk
