// CUTLASS's warp-specialised SM90 kernels around a visitor tree.
//
// The plan has already chosen everything, so the collectives are named directly: the builders and
// the device adapter would include and search every architecture's kernels.
#pragma once

#include "sm90_operands.hpp"
#include "sm90_tiling.hpp"

namespace cutlass::epilogue::collective {
template <class DispatchPolicy, class... Args>
class CollectiveEpilogue;
}

// clang-format off: CUTLASS's headers rely on those before them.
#include <cutlass/epilogue/collective/sm90_epilogue_tma_warpspecialized.hpp>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>
// clang-format on

#include "sm90_promotion.hpp"
#include "sm90_scheduler.hpp"
#include "sm90_stream_k.hpp"
#include "sm90_tensor_map.hpp"

namespace evt::sm90 {

namespace detail {

namespace builders = cutlass::gemm::collective::detail;

template <class Element, class Stride, int kMN, int kK, int kSharers>
struct OperandPath {
  using Mma = std::conditional_t<std::is_same_v<Element, float>, cutlass::tfloat32_t, Element>;
  static constexpr auto kMajor =
      std::is_same_v<Stride, KMajor> ? cute::GMMA::Major::K : cute::GMMA::Major::MN;
  using Copy = std::conditional_t<kSharers == 1, cute::SM90_TMA_LOAD, cute::SM90_TMA_LOAD_MULTICAST>;
  using SmemAtom = decltype(builders::ss_smem_selector<kMajor, Mma, cute::Int<kMN>, cute::Int<kK>>());
};

// In a grouped product the scheduler gives a tile's first row, which may be any row of a.
template <class Mainloop>
struct FromAnyRow : Mainloop {
  template <class Pipeline, class State, class Inputs, class Tile, class... Rest>
  CUTLASS_DEVICE void load(typename Mainloop::Params const& params, Pipeline pipeline, State state,
                           Inputs const& inputs, Tile const& tile, Rest&&... rest) {
    auto const [row, n, k, group] = tile;
    auto const a = cute::domain_offset(cute::make_coord(row, 0, 0, 0, 0), cute::get<0>(inputs));
    Mainloop::load(params, pipeline, state, cute::make_tuple(a, cute::get<1>(inputs)),
                   cute::make_coord(0, n, k, group), rest...);
  }
};

}  // namespace detail

// With `kPromote`, FP8 sums move into full floats after each stage.
template <class Tiling, class ClusterShape, int kStages, class ElementA, class StrideA,
          class ElementB, class StrideB, bool kPromote = false>
struct Mainloop {
  using TileShape = typename Tiling::TileShape;
  static constexpr int kDepth = cute::size<2>(TileShape{});
  static constexpr int kWarpGroups = Tiling::kSubtileRows / 64;
  using A = detail::OperandPath<ElementA, StrideA, Tiling::kTileRows, kDepth,
                                cute::size<1>(ClusterShape{})>;
  using B = detail::OperandPath<ElementB, StrideB, Tiling::kTileColumns, kDepth,
                                cute::size<0>(ClusterShape{})>;
  using Accumulator = Wide<ElementA>;
  using Schedule =
      std::conditional_t<kWarpGroups == 2, cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                         cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
  using Policy = cutlass::gemm::MainloopSm90TmaGmmaWarpSpecialized<kStages, ClusterShape, Schedule>;
  using TiledMma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<typename A::Mma, typename B::Mma, Accumulator, TileShape, A::kMajor,
                                 B::kMajor>(),
      cute::Layout<cute::Shape<cute::Int<kWarpGroups>, cute::_1, cute::_1>>{}));
  using Stock = cutlass::gemm::collective::CollectiveMma<
      Policy, TileShape, ElementA, StrideA, ElementB, StrideB, TiledMma, typename A::Copy,
      typename A::SmemAtom, void, cute::identity, typename B::Copy, typename B::SmemAtom, void,
      cute::identity>;
  using Dense = std::conditional_t<kPromote, Promoting<Stock>, Stock>;
  using Collective = std::conditional_t<Tiling::kIsGrouped, detail::FromAnyRow<Dense>, Dense>;

  // TMA writes the zeros past a's last row more slowly than it loads rows, so a short a gets a box
  // of its own height. The other rows of a stage then hold anything, and so do their sums, which
  // are padding.
  static void fit_box_to_rows(typename Stock::Params& params, Problem const& problem) {
    constexpr int kSharers = cute::size<1>(ClusterShape{});
    if constexpr (std::is_same_v<StrideA, KMajor> && !Tiling::kIsGrouped) {
      if (problem.m >= Tiling::kTileRows / kSharers) return;
      constexpr int kBoxDepth = cute::size<1>(typename A::SmemAtom{});
      TensorMap<typename Stock::InternalElementA, 3, kBoxDepth * sizeof(ElementA)> const map{
          {{problem.k, 1, kBoxDepth},
           {problem.m, problem.a.stride, problem.m},
           {problem.l, problem.a.batch_stride, 1}}};
      params.tma_load_a.tma_desc_ = map.encode(problem.a.data);
      params.tma_transaction_bytes_mk = kSharers * problem.m * kDepth * sizeof(ElementA);
      params.tma_transaction_bytes = params.tma_transaction_bytes_mk + params.tma_transaction_bytes_nk;
    }
  }
};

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

template <class Kernel>
__global__ __launch_bounds__(Kernel::MaxThreadsPerBlock, 1) void gemm_kernel(
    __grid_constant__ typename Kernel::Params const params) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(EVT_HOST_ONLY)
  extern __shared__ __align__(1024) char shared_memory[];
  await_earlier_kernels();
  Kernel{}(params, shared_memory);
#else
  __trap();  // Compile with -gencode=arch=compute_90a,code=sm_90a.
#endif
}

// Clusters walk down panels `kPanel` wide, along the axis `kRaster`: 'm', 'n', or else the shorter,
// whose operand has the best chance to stay in L2 from one panel to the next.
template <class Tiling, class Mainloop, class Epilogue, int kPanel, char kRaster, bool kStreamK>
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

    dim3 const cluster(cute::size<0>(Cluster{}), cute::size<1>(Cluster{}));
    Grid grid{cluster, Kernel::MaxThreadsPerBlock, Kernel::SharedStorageSize, cluster};
    static PerDevice resident_clusters;
    int clusters = 0;
    EVT_TRY(resident_clusters.get(clusters, [&](int, int& count) {
      EVT_TRY(allow_shared_memory(gemm_kernel<Kernel>, grid.shared_bytes));
      LaunchConfig config(grid, stream);
      config.set_cluster(cluster);
      return check(cudaOccupancyMaxActiveClusters(&count, gemm_kernel<Kernel>, &config));
    }));
    // Each group may end in a part of a tile.
    int64_t const down = ceil_div(problem.m, Scheduler::kRows);
    int64_t const tiles = ceil_div(problem.n, Scheduler::kColumns) *
                          (Tiling::kIsGrouped ? down + problem.l : down * problem.l);
    EVT_REQUIRE(is_size(tiles), "the product has too many tiles");

    typename Kernel::Arguments args;
    args.problem_shape = {problem.m, problem.n, problem.k, problem.l};
    set_operands(args.mainloop, problem);
    args.epilogue = epilogue;
    args.hw_info.sm_count = clusters;  // Unused, but CUTLASS would ask the driver for it.
    int const rows = Tiling::kIsGrouped ? problem.m / problem.l : problem.m;
    [[maybe_unused]] bool const along_n = kRaster ? kRaster == 'n' : problem.n < rows;
    args.scheduler = Scheduler::arrange(
        {{{problem.m, problem.n}, problem.offsets}, problem.l, kPanel, along_n}, int(tiles), clusters,
        problem.k, workspace);
    grid.blocks.x *= clusters;

    auto params = Kernel::to_underlying_arguments(args, nullptr);
    Mainloop::fit_box_to_rows(params.mainloop, problem);
    return launch_kernel(gemm_kernel<Kernel>, grid, stream, params);
  }
};

}  // namespace evt::sm90
