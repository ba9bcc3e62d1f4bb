// Matrices as the bulk copy engine sees them. It moves boxes of them, and fills with zeros,
// or leaves unwritten, what lies outside a tensor.
#pragma once

#include <dlfcn.h>

#include "arch/hopper.cuh"

#include "ops/matmul/matmul.h"

namespace jax_topk {

constexpr int kBoxBytes = 128;  // Across; less for MX codes.
constexpr int kPanel = 64;      // That many bytes of 16-bit elements.

struct Boxes {
  CUtensorMap map;
  int32_t stack_step;  // From one entry of the stack to the next; 0 if they share the array.
};

// One matrix for each group.
struct GroupMatrices : Boxes {
  JAX_TOPK_DEVICE int4 corner(int32_t entry, int32_t group, int32_t row, int32_t column) const {
    return {column, row, group, entry * stack_step};
  }
};

// A matrix whose boxes can end at any row, so that none touches another group's. Its tensor has two
// axes that both step by one row: a box is cut at the end of the first, and placed by the second.
// The last axis takes the first one's length off again, as addresses wrap round at 2^64. Moving the
// tensor's origin instead would fault: the engine touches it for a box that lies wholly outside.
constexpr int32_t kCutAxis = 1 << 30;

template <int kBoxRows>
struct RaggedRows : Boxes {
  JAX_TOPK_DEVICE int4 corner(int32_t entry, int32_t row, int32_t rows, int32_t column) const {
    const int32_t kept = clamp(rows, 0, kBoxRows);
    return {column, kCutAxis - kept, entry * stack_step + row + kept, kCutAxis};
  }
};

// Describes arrays to the driver, and remembers whether it took them all.
class BoxEncoder {
 public:
  explicit BoxEncoder(const GroupedRows& problem) : problem_(problem) {}

  void encode(GroupMatrices& boxes, Stacked array, uint64_t rows, uint64_t columns, int bits,
              int box_rows = kPanel) {
    boxes.stack_step = array.stride != 0;
    const uint64_t groups = problem_.groups, row_bytes = columns * bits / 8;
    const int bytes = ceil_div(bits, 8);
    encode(boxes.map, array.data,
           {row_bytes / bytes, rows, groups, array.stride ? problem_.stack : 1u},
           {row_bytes, rows * row_bytes, groups * rows * row_bytes}, bytes, box_rows,
           kPanel * bits / 8);
  }

  template <int kBoxRows>
  void encode(RaggedRows<kBoxRows>& boxes, Stacked array, uint64_t columns) {
    const uint64_t row_bytes = 2 * columns;
    boxes.stack_step = array.stride / row_bytes;
    encode(boxes.map, array.data, {columns, kCutAxis, kMaxStackedRows + 1, kCutAxis + 1},
           {row_bytes, row_bytes, (uint64_t{1} << 34) - row_bytes}, 2, kBoxRows, kBoxBytes);
  }

  bool succeeded() const { return succeeded_; }

 private:
  void encode(CUtensorMap& map, void* data, const cuuint64_t (&sizes)[4],
              const cuuint64_t (&strides)[3], int bytes, cuuint32_t box_rows,
              cuuint32_t box_bytes) {
    if (!data) return;
    // Linking to the driver would keep the module from loading on a machine with no GPU.
    static const auto encode_tiled = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
    const cuuint32_t box[] = {box_bytes / bytes, box_rows, 1, 1};
    const cuuint32_t dense[] = {1, 1, 1, 1};
    const auto type = bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    const auto swizzle = box_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                         : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                           : CU_TENSOR_MAP_SWIZZLE_128B;
    // Where rows straddle cache lines, fetching further ahead only takes the cache's time.
    const bool straddles = box_bytes == kBoxBytes && strides[0] % kBoxBytes != 0;
    const auto promotion =
        straddles ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    succeeded_ &= CUDA_SUCCESS == encode_tiled(&map, type, 4, data, sizes, strides, box, dense,
                                               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                                               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }

  const GroupedRows& problem_;
  bool succeeded_ = true;
};

// Where a row's 16-byte `vector` lies in a box in shared memory, which the engine swizzles.
template <int kRowBytes = kBoxBytes>
JAX_TOPK_DEVICE uint32_t swizzled(uint32_t row, uint32_t vector) {
  return row * kRowBytes + (vector ^ row % 8 / (kBoxBytes / kRowBytes)) * kVectorBytes;
}

}  // namespace jax_topk
