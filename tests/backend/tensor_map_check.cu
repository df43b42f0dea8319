// Has CuTe describe matrices to a stand-in for the driver that sets every bit, and prints which
// bits of the second word were cleared.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include <cstdio>
#include <cstring>

#include "evt/sm100/gemm.hpp"

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void*,
                                cuuint64_t const*, cuuint64_t const*, cuuint32_t const*,
                                cuuint32_t const*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  std::memset(map, 0xff, sizeof *map);
  return CUDA_SUCCESS;
}

template <class Element>
void describe(int rows, int columns, int64_t stride) {
  using namespace cute;
  auto const layout = make_layout(make_shape(columns, rows), make_stride(_1{}, stride));
  auto const tensor = make_tensor(make_gmem_ptr(static_cast<Element*>(nullptr)), layout);
  auto const copy = make_tma_copy(SM90_TMA_LOAD{}, tensor, Layout<Shape<_16, _8>>{});
  std::printf("%llx\n", static_cast<unsigned long long>(~copy.get_tma_descriptor()->opaque[1]));
}

int main() {
  describe<cutlass::bfloat16_t>(256, 248, 256);
  describe<cutlass::bfloat16_t>(256, 256, 256);
  describe<float>(256, 120, 128);
  describe<float>(256, 128, 128);
  describe<int8_t>(2, 16, 1 << 16);
  describe<int8_t>(3, 16, 1 << 16);
}
