// CUTLASS's 2.x kernels around a visitor tree. They need no TMA, take any alignment, and run on
// every card from SM80 on.
#pragma once

#pragma nv_diagnostic push
#pragma nv_diag_suppress 20012  // CUTLASS 4.7 marks a defaulted constructor as __device__.
// clang-format off: CUTLASS's headers rely on those before them.
#include "visitor.hpp"
#include <cutlass/gemm/kernel/default_gemm_universal_with_visitor.h>
// clang-format on
#pragma nv_diagnostic pop

#include <algorithm>

#include "../core/launch.hpp"

namespace evt::sm80 {

template <class Element_, class Layout_, int kAlignment_>
struct Matrix {
  using Element = Element_;
  using Layout = Layout_;
  static constexpr int kAlignment = kAlignment_;
};

template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreadCount, 1) void gemm_kernel(
    __grid_constant__ typename Kernel::Params const params) {
  extern __shared__ __align__(1024) char shared_memory[];
  await_earlier_kernels();
  admit_next_kernel();
  Kernel::invoke(params, *reinterpret_cast<typename Kernel::SharedStorage*>(shared_memory));
}

template <class Tiling, class Tree, class A, class B, class Architecture, class Operator,
          int kStages>
struct Gemm {
  using Accumulator = Wide<typename A::Element>;
  using Instruction = cutlass::gemm::GemmShape<16, 8, 32 / sizeof(typename A::Element)>;
  using Swizzle =
      std::conditional_t<Tiling::kStreamK, cutlass::gemm::threadblock::ThreadblockSwizzleStreamK,
                         cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>>;
  using Kernel = typename cutlass::gemm::kernel::DefaultGemmWithVisitor<
      typename A::Element, typename A::Layout, cutlass::ComplexTransform::kNone, A::kAlignment,
      typename B::Element, typename B::Layout, cutlass::ComplexTransform::kNone, B::kAlignment,
      cutlass::half_t, cutlass::layout::RowMajor, Tiling::kRun, Accumulator, float,
      cutlass::arch::OpClassTensorOp, Architecture, typename Tiling::TileShape,
      typename Tiling::WarpShape, Instruction, Tree, Swizzle, kStages, Operator,
      Tiling::ThreadMap::Stages>::GemmKernel;
  using Params = typename Kernel::Params;
  using Arguments = typename Tree::Arguments;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::SharedStorage);

  // Stream-K's share depends on the current device, and is never empty, even where k is not split.
  // The zeros can lie in it: a product that needs them is not split, and its flags are zeros too.
  static size_t workspace_size(Problem problem) {
    size_t const zeros = problem.zeros_size();
    bool const may_split = problem.k > 0;
    problem.k = std::max(problem.k, 1);
    Params params;
    bool const is_known = Tiling::kStreamK && !problem.is_empty() &&
                          make_params(params, problem, {}, may_split) == kSuccess;
    return std::max(zeros, is_known ? params.get_workspace_size() : 0);
  }

  static Status launch(Problem problem, Arguments const& epilogue, void* workspace,
                       cudaStream_t stream) {
    EVT_TRY(require_major(8, 99, "the kernel needs a card of compute capability 8.0 or more"));
    EVT_REQUIRE(problem.l < 65536, "l must be below 65536 for a kernel without TMA");
    bool const may_split = problem.k > 0;
    EVT_TRY(problem.replace_empty_operands(workspace, stream));
    Params params;
    EVT_TRY(make_params(params, problem, epilogue, may_split));
    if constexpr (Tiling::kStreamK) {
      if (params.init_workspace(workspace, stream) != cutlass::Status::kSuccess) {
        return fail(kCudaError, "the workspace could not be cleared");
      }
    }
    Grid const grid{params.get_grid_dims(), Kernel::kThreadCount, kSharedBytes};
    EVT_REQUIRE(grid.blocks.y < 65536, "n is too large for a kernel without TMA");
    return launch_kernel(gemm_kernel<Kernel>, grid, stream, params);
  }

 private:
  static Status make_params(Params& params, Problem const& problem, Arguments const& epilogue,
                            bool may_split) {
    static PerDevice resident_blocks;
    int blocks = 0, multiprocessors = 0;
    EVT_TRY(resident_blocks.get(blocks, [](int, int& count) {
      EVT_TRY(allow_shared_memory(gemm_kernel<Kernel>, kSharedBytes));
      return check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
          &count, gemm_kernel<Kernel>, Kernel::kThreadCount, kSharedBytes));
    }));
    EVT_TRY(device_attribute<cudaDevAttrMultiProcessorCount>(multiprocessors));

    // In kGemm mode a batch would mean split-K, which runs the epilogue on partial sums.
    using Mode = cutlass::gemm::GemmUniversalMode;
    typename Kernel::Arguments const args(
        problem.l > 1 || !may_split ? Mode::kBatched : Mode::kGemm, {problem.m, problem.n, problem.k},
        problem.l, epilogue, problem.a.data, problem.b.data, nullptr, nullptr,
        problem.a.batch_stride, problem.b.batch_stride, 0, 0, problem.a.stride, problem.b.stride,
        int64_t{0}, int64_t{0});
    params = Params(args, multiprocessors, blocks);
    return kSuccess;
  }
};

}  // namespace evt::sm80
