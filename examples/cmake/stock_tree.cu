// A tree of CUTLASS's own nodes in CUTLASS's own SM80 kernel. It needs no other file of evt's.
#include "scaled_silu.hpp"

// clang-format off: CUTLASS's headers rely on those before them.
#include <cutlass/gemm/kernel/default_gemm_universal_with_visitor.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include "testing.h"

namespace generated = scaled_silu_kernel;
namespace gemm = cutlass::gemm;

using ThreadblockShape = gemm::GemmShape<128, 128, 32>;
using WarpShape = gemm::GemmShape<64, 64, 32>;
using Fused = generated::Epilogue<ThreadblockShape, WarpShape>;

using Gemm = gemm::device::GemmUniversalAdapter<gemm::kernel::DefaultGemmWithVisitor<
    cutlass::bfloat16_t, cutlass::layout::RowMajor, cutlass::ComplexTransform::kNone, 8,
    cutlass::bfloat16_t, cutlass::layout::ColumnMajor, cutlass::ComplexTransform::kNone, 8,
    generated::ElementC, cutlass::layout::RowMajor, generated::kAlignmentC,
    generated::ElementAccumulator, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
    ThreadblockShape, WarpShape, gemm::GemmShape<16, 8, 16>, Fused::Callbacks,
    gemm::threadblock::GemmIdentityThreadblockSwizzle<>, /*Stages=*/3,
    cutlass::arch::OpMultiplyAdd, /*EpilogueStages=*/1>::GemmKernel>;

void require(cutlass::Status status) {
  if (status != cutlass::Status::kSuccess) fail(cutlass::cutlassGetStatusString(status));
}

void run(generated::Arguments const& args, cudaStream_t stream) {
  if (char const* const problem = generated::check(args)) fail(problem);

  // The tree does all loads and stores, so there is no C and no D.
  Gemm::Arguments const gemm_args(
      gemm::GemmUniversalMode::kGemm, {int(args.m), int(args.n), int(args.k)}, /*batch_count=*/1,
      Fused::tree_arguments(args), args.a, args.b, nullptr, nullptr, /*batch strides*/ 0, 0, 0, 0,
      args.a_stride_m, args.b_stride_n, int64_t{0}, int64_t{0});
  require(Gemm::can_implement(gemm_args));
  require(generated::initialize(args, stream));
  require(Gemm{}(gemm_args, /*workspace=*/nullptr, stream));
  require(cudaStreamSynchronize(stream));
}

int main() {
  constexpr int m = Product::m, n = Product::n;
  Product product;
  Buffer<float> scale(m, product.random);
  Buffer<bf16> bias(n, product.random), activated(m * n), pre(m * n);

  generated::Arguments args = scaled_silu_defaults();
  args.m = m, args.n = n, args.k = Product::k;
  generated::dense_strides(args);
  args.a = product.a.data();
  args.b = product.b.data();
  args.scale = scale.data();
  args.bias = bias.data();
  args.activated = activated.data();
  args.pre = pre.data();
  run(args, nullptr);
  activated.fetch();
  pre.fetch();

  for (int row = 0; row < m; ++row) {
    for (int column = 0; column < n; ++column) {
      int const i = row * n + column;
      double const x = product.at(row, column) * scale[row] + bias[column];
      double const y = x / (1 + std::exp(-x));
      expect("pre", pre[i], x, kRounding * std::abs(x));
      expect("activated", activated[i], y, kRounding * std::abs(y));
    }
  }
  std::puts("scaled_silu: ok");
}
