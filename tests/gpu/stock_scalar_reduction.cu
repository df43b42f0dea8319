// Feeds one tile of ones to CUTLASS's own SM80 scalar reduction, as its epilogue would.

// clang-format off: CUTLASS's headers rely on those before them.
#include <cute/tensor.hpp>
#include <cutlass/arch/memory.h>
#include <cutlass/gemm_coord.h>
#include <cutlass/numeric_conversion.h>
#include <cutlass/epilogue/threadblock/default_thread_map_tensor_op.h>
#include <cutlass/epilogue/threadblock/fusion/visitors.hpp>
// clang-format on

namespace visitor = cutlass::epilogue::threadblock;
using cutlass::gemm::GemmShape;

constexpr int kRun = 8;
using ThreadMap = visitor::OutputTileThreadLayout<GemmShape<128, 128, 32>, GemmShape<64, 64, 32>,
                                                  cutlass::half_t, kRun>;
using Sum = visitor::VisitorScalarReduction<cutlass::plus, cutlass::atomic_add, ThreadMap, float,
                                            float, cutlass::FloatRoundStyle::round_to_nearest>;

__global__ void sum_ones(Sum::Params params, int m, int n) {
  Sum node(params, Sum::SharedStorage{});
  auto callbacks = node.get_callbacks({0, 0, 0}, threadIdx.x, cute::make_shape(m, n, 1));
  cutlass::Array<float, kRun> ones;
  ones.fill(1.0f);

  callbacks.begin_epilogue();
  for (int step = 0; step < cute::size<2>(callbacks.tC_cSrc); ++step) {
    for (int row = 0; row < cute::size<1>(callbacks.tC_cSrc); ++row) {
      for (int column = 0; column < cute::size<0>(callbacks.tC_cSrc); ++column) {
        callbacks.visit(step, row, column, /*frg_idx=*/0, ones, ones);
      }
    }
  }
  callbacks.end_epilogue();
}

// Adds to `total`, on the device. The tile holds m by n, and n is a multiple of 8.
extern "C" __attribute__((visibility("default"))) int stock_sum(float* total, int m, int n) {
  sum_ones<<<1, ThreadMap::kThreads>>>({total, 0.0f, {}}, m, n);
  cudaError_t const status = cudaGetLastError();
  return status != cudaSuccess ? status : cudaDeviceSynchronize();
}
