// Works around a fault of the drivers for Blackwell. In TMA's description of a tensor that spans less
// than 128 KiB they may set bit 85, and copies then fault now and then. NVIDIA's release notes say
// to clear it. Drivers without the fault leave it clear, so there is no need to ask which this is.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace evt {

inline int element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return 8;
    default: return 4;
  }
}

// Takes what cuTensorMapEncodeTiled took: `strides` count bytes, and start at the second axis.
inline void mend_small_tensor_map(CUtensorMap& map, CUtensorMapDataType type, int rank,
                                  uint64_t const* extents, uint64_t const* strides) {
  uint64_t span = extents[0] * element_bytes(type);
  for (int axis = 1; axis < rank; ++axis) span += (extents[axis] - 1) * strides[axis - 1];
  if (span < 128 * 1024) map.opaque[1] &= ~(uint64_t{1} << (85 - 64));
}

}  // namespace evt
