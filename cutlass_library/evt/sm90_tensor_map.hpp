// TMA's description of a tensor and of the box that one copy moves.
#pragma once

#include <cute/tensor.hpp>

namespace evt::sm90 {

// Mode 0 is contiguous. A row of the box has `kRowBytes`, and is swizzled as widely as it is long.
template <class Element, int kRank, int kRowBytes>
struct TensorMap {
  struct Mode {
    int64_t extent, stride;  // In elements.
    int box;
  };
  Mode modes[kRank];

  // The launcher has checked all that could make this fail.
  cute::TmaDescriptor encode(void const* data) const {
    cuuint64_t extents[kRank], strides[kRank];
    cuuint32_t box[kRank], steps[kRank];
    for (int i = 0; i < kRank; ++i) {
      extents[i] = modes[i].extent;
      strides[i] = modes[i].stride * sizeof(Element);
      box[i] = modes[i].box;
      steps[i] = 1;
    }
    constexpr auto kSwizzle = kRowBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                              : kRowBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                              : kRowBytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                : CU_TENSOR_MAP_SWIZZLE_NONE;
    cute::TmaDescriptor descriptor{};
    CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)
    (&descriptor, cute::TMA::to_CUtensorMapDataType<Element>(), kRank, const_cast<void*>(data),
     extents, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzle,
     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return descriptor;
  }
};

}  // namespace evt::sm90
