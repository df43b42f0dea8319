// CUTLASS's warp-specialised SM90 kernels around a visitor tree.
//
// The plan has already chosen everything, so the collectives are named directly: the builders and
// the device adapter would include and search every architecture's kernels.
#pragma once

#include "sm90_mainloop.hpp"

namespace cutlass::epilogue::collective {
template <class DispatchPolicy, class... Args>
class CollectiveEpilogue;
}

// clang-format off: CUTLASS's headers rely on those before them.
#include <cutlass/epilogue/collective/sm90_epilogue_tma_warpspecialized.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>
// clang-format on

#include "sm90_stream_k.hpp"

namespace evt::sm90 {

// C or D may be void. With `kShareBuffers`, D is staged where C was.
template <class Tiling, class Tree, class ElementC, class StrideC, class ElementD, class StrideD,
          bool kShareBuffers>
struct Epilogue {
  using D = std::conditional_t<std::is_void_v<ElementD>, uint8_t, ElementD>;
  using C = std::conditional_t<std::is_void_v<ElementC>, D, ElementC>;
  using Policy = cutlass::epilogue::Sm90TmaWarpSpecialized<
      Tiling::kLoadStages, Tiling::kStoreStages, Tiling::kRows * Tiling::kColumns, kShareBuffers,
      /*DelayTmaStore=*/std::is_void_v<ElementC>>;
  using Collective = cutlass::epilogue::collective::CollectiveEpilogue<
      Policy, typename Tiling::TileShape, typename Tiling::EpilogueTile, ElementC, StrideC, ElementD,
      StrideD, Tree, cute::SM90_TMA_LOAD, typename Tiling::template SmemAtom<C, StrideC>,
      typename Tiling::template LoadOp<C, StrideC>, cute::SM90_TMA_STORE,
      typename Tiling::template SmemAtom<D, StrideD>, typename Tiling::template StoreOp<D, StrideD>,
      cute::Copy_Atom<cute::SM90_U32x4_STSM_N, cutlass::half_t>, void>;
};

template <class Kernel, bool kWaitsFirst>
__global__ __launch_bounds__(Kernel::MaxThreadsPerBlock, 1) void gemm_kernel(
    __grid_constant__ typename Kernel::Params const params) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(EVT_HOST_ONLY)
  extern __shared__ __align__(1024) char shared_memory[];
  if (kWaitsFirst) await_earlier_kernels();  // Otherwise the main loop does, a little later.
  Kernel{}(params, shared_memory);
#else
  __trap();  // Compile with -gencode=arch=compute_90a,code=sm_90a.
#endif
}

// Clusters walk down panels `kPanel` wide, along the axis `kRaster`, 'm' or 'n'. What is 0 is chosen
// at launch.
// `kLoadsScalars` is for a tree with a node that reads memory as soon as it is constructed.
template <class Tiling, class Mainloop, class Epilogue, int kPanel, char kRaster, bool kStreamK,
          bool kLoadsScalars>
struct Gemm {
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cute::Shape<int, int, int, int>, typename Mainloop::Collective, typename Epilogue::Collective,
      std::conditional_t<kStreamK, StreamK, PanelOrder<Tiling::kIsGrouped>>>;
  using Scheduler = typename Kernel::TileScheduler;
  using Arguments = typename Kernel::EpilogueArguments;
  static_assert(Kernel::SharedStorageSize <= 227 * 1024, "a block has 227 KiB of shared memory");

  static size_t workspace_size(Problem const& problem) {
    return problem.k > 0 ? Scheduler::kWorkspaceBytes : problem.zeros_size();
  }

  static Status launch(Problem problem, Arguments const& epilogue, void* workspace,
                       cudaStream_t stream) {
    using Cluster = typename Kernel::ClusterShape;
    EVT_TRY(require_major(9, 9, "a kernel for sm90 needs a card of compute capability 9.0"));
    EVT_TRY(problem.replace_empty_operands(workspace, stream));

    auto* const kernel = gemm_kernel<Kernel, kLoadsScalars>;
    dim3 const cluster(cute::size<0>(Cluster{}), cute::size<1>(Cluster{}));
    Grid grid{cluster, Kernel::MaxThreadsPerBlock, Kernel::SharedStorageSize, cluster};
    static PerDevice resident_clusters;
    int clusters = 0;
    EVT_TRY(resident_clusters.get(clusters, [&](int, int& count) {
      EVT_TRY(allow_shared_memory(kernel, grid.shared_bytes));
      LaunchConfig config(grid, stream);
      config.set_cluster(cluster);
      return check(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
    }));
    EVT_REQUIRE(is_size(Scheduler::count_jobs(problem)), "the product has too many tiles");

    typename Kernel::Arguments args;
    args.problem_shape = {problem.m, problem.n, problem.k, problem.l};
    args.mainloop = problem;
    args.epilogue = epilogue;
    args.hw_info.sm_count = clusters;  // Unused, but CUTLASS would ask the driver for it.
    args.scheduler = Scheduler::arrange(problem, panels(problem), clusters, workspace);
    grid.blocks.x *= clusters;
    return launch_kernel(kernel, grid, stream,
                         Kernel::to_underlying_arguments(args, nullptr));
  }

 private:
  // Panels run along the shorter axis, whose operand has the best chance to stay in L2 from one to the
  // next. But where one panel along m covers the product, that was measured to be faster.
  static Panels panels(Problem const& problem) {
    constexpr int kColumns = Tiling::kTileColumns * cute::size<1>(typename Kernel::ClusterShape{});
    constexpr int kAlongM = kPanel ? kPanel : kColumns <= 160 ? 16 : 8, kAlongN = kPanel ? kPanel : 8;
    int const rows = Tiling::kIsGrouped ? problem.m / problem.l : problem.m;
    bool const along_n = kRaster ? kRaster == 'n' : kAlongM * kColumns < problem.n && problem.n < rows;
    return {along_n ? kAlongN : kAlongM, along_n};
  }
};

}  // namespace evt::sm90
