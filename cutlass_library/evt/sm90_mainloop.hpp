// The collective main loop of the SM90 kernels: CUTLASS's types and pipeline, with evt's loops.
#pragma once

#include "sm90_loader.hpp"

// clang-format off: CUTLASS's headers rely on those before them.
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
// clang-format on

#include "sm90_instruction.hpp"
#include "sm90_multiply.hpp"
#include "sm90_scheduler.hpp"

namespace evt::sm90 {

namespace detail {

template <class Stock, class Instruction, class A, class B, bool kGrouped, bool kPromote>
struct Collective : Stock {
  using TileShape = typename Stock::TileShape;
  using ClusterShape = typename Stock::DispatchPolicy::ClusterShape;
  using Clusters = CoverOf<ClusterShape, kGrouped>;
  using Pipeline = typename Stock::MainloopPipeline;
  using State = typename Stock::PipelineState;
  using Storage = typename Stock::TensorStorage;
  static constexpr int kRows = cute::size<0>(TileShape{}), kColumns = cute::size<1>(TileShape{});
  static constexpr int kDepth = cute::size<2>(TileShape{});

  using Arguments = Problem;
  struct Params {
    A a;
    B b;
    static constexpr uint32_t tma_transaction_bytes = Stock::TmaTransactionBytes;
  };

  template <class Shape>
  static Params to_underlying_arguments(Shape const&, Problem const& problem, void*) {
    // With one row of clusters each part of b is read once, and need not push anything out of L2.
    bool const is_streamed = problem.l == 1 && problem.m <= kRows * kDown;
    Params params{A(problem.a, problem.m, problem, false), B(problem.b, problem.n, problem, is_streamed)};
    if (kDown > 1 && kAcross > 1) {
      // Blocks on a diagonal do not wait for each other's releases. Only the bytes that both need from
      // their neighbours keep one from getting a round ahead, and releasing a stage in the other's name.
      params.a.skip_nothing();
      params.b.skip_nothing();
    }
    return params;
  }

  CUTLASS_DEVICE static void prefetch_tma_descriptors(Params const& params) {
    params.a.prefetch();
    params.b.prefetch();
  }

  // All threads come here once the barriers are set up, which can be done while the kernel before
  // still runs. CUTLASS's kernels want the tiled operands, but read only how many tiles those have.
  template <class Shape>
  CUTLASS_DEVICE auto load_init(Shape const& shape, Params const&) const {
    await_earlier_kernels();
    auto const [m, n, k, l] = shape;
    auto const tiled = [steps = (k + kDepth - 1) / kDepth, l = l](int size, int tile) {
      int const tiles = (size + tile - 1) / tile;
      return cute::make_tensor(static_cast<char const*>(nullptr),
                               cute::make_layout(cute::make_shape(1, 1, tiles, steps, l),
                                                 cute::make_stride(0, 0, 0, 0, 0)));
    };
    return cute::make_tuple(tiled(m, kRows), tiled(n, kColumns));
  }

  template <class Tiled, class Tile, class Step>
  CUTLASS_DEVICE void load(Params const& params, Pipeline pipeline, State state, Tiled const& tiled,
                           Tile const& tile, Step first_step, int steps, int, uint32_t rank,
                           Storage& storage) {
    if (!cute::elect_one_sync()) return;
    int const m = cute::get<0>(tile), l = cute::get<3>(tile);
    // In a grouped product the scheduler gives a tile's first row, which may be any row of a.
    int const row = kGrouped ? m : m * kRows, column = cute::get<1>(tile) * kColumns;
    auto const load_shared_by = [&](auto sharers_of_a, auto sharers_of_b) {
      auto const a = params.a.boxes(row, l, sharers_of_a);
      auto const b = params.b.boxes(column, l, sharers_of_b);
      unsigned const skipped = a.skipped_bytes() + b.skipped_bytes();
      CUTLASS_PRAGMA_NO_UNROLL
      for (int k = *first_step * kDepth; steps > 0; --steps, ++state, k += kDepth) {
        pipeline.producer_acquire(state);
        uint64_t* const barrier = pipeline.producer_get_barrier(state);
        a.load(k, storage.smem_A.data(), state.index(), barrier);
        b.load(k, storage.smem_B.data(), state.index(), barrier);
        // The pipeline has told the barrier to expect a whole stage.
        if (skipped) Pipeline::FullBarrier::complete_transaction(barrier, rank, skipped);
      }
    };
    if constexpr (Clusters::kTurns) {
      if (Clusters::is_turned(m, cute::shape<2>(cute::get<0>(tiled)))) {
        return load_shared_by(in_column(rank), in_row(rank));
      }
    }
    load_shared_by(in_row(rank), in_column(rank));
  }

  template <class Sums>
  CUTLASS_DEVICE void mma(Pipeline pipeline, State state, Sums& sums, int steps, int thread,
                          Storage& storage, Params const&) {
    static_assert(decltype(cute::size<2>(sums))::value == 1, "one instruction must span the tile");
    // The shuffle tells the compiler that this is the same for a whole warp.
    int const warp_group = __shfl_sync(0xffffffff, thread / 128, 0);
    auto const own = typename Stock::TiledMma{}.get_slice(warp_group * 128);
    auto const a = own.make_fragment_A(own.partition_A(cute::make_tensor(
        cute::make_smem_ptr(storage.smem_A.data()), typename Stock::SmemLayoutA{})));
    auto const b = own.make_fragment_B(own.partition_B(cute::make_tensor(
        cute::make_smem_ptr(storage.smem_B.data()), typename Stock::SmemLayoutB{})));
    if constexpr (kPromote) {
      multiply_and_promote<Instruction>(pipeline, state, steps, a, b, sums);
    } else {
      multiply<Instruction>(pipeline, state, steps, a, b, sums);
    }
  }

  // Waits for the instructions in flight, and releases their stage.
  CUTLASS_DEVICE void mma_tail(Pipeline pipeline, State state, int steps) {
    if constexpr (!kPromote) Stock::mma_tail(pipeline, state, steps);
  }

 private:
  // Ranks run down a cluster's columns.
  static constexpr int kDown = cute::size<0>(ClusterShape{}), kAcross = cute::size<1>(ClusterShape{});
  static constexpr int kFirstColumn = (1 << kDown) - 1;
  static constexpr int kFirstRow = ((1 << kDown * kAcross) - 1) / kFirstColumn;

  CUTLASS_DEVICE static Sharers<kAcross> in_row(unsigned rank) {
    return {int(rank / kDown % kAcross), uint16_t(kFirstRow << rank % kDown)};
  }
  CUTLASS_DEVICE static Sharers<kDown> in_column(unsigned rank) {
    return {int(rank % kDown), uint16_t(kFirstColumn << rank / kDown * kDown)};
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
  static constexpr bool kGrouped = Tiling::kIsGrouped;
  using A = Loader<ElementA, StrideA, Tiling::kTileRows, kDepth, cute::size<1>(ClusterShape{}),
                   /*kFromAnyRow=*/kGrouped>;
  using B = Loader<ElementB, StrideB, Tiling::kTileColumns, kDepth, cute::size<0>(ClusterShape{})>;
  using Schedule =
      std::conditional_t<kWarpGroups == 2, cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                         cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
  using Policy = cutlass::gemm::MainloopSm90TmaGmmaWarpSpecialized<kStages, ClusterShape, Schedule>;
  using Instruction = decltype(select_instruction<A, B, Wide<ElementA>, TileShape>());
  using TiledMma = decltype(cute::make_tiled_mma(
      typename Instruction::Op{},
      cute::Layout<cute::Shape<cute::Int<kWarpGroups>, cute::_1, cute::_1>>{}));
  using Stock = cutlass::gemm::collective::CollectiveMma<
      Policy, TileShape, ElementA, StrideA, ElementB, StrideB, TiledMma, cute::SM90_TMA_LOAD,
      typename A::SmemAtom, void, cute::identity, cute::SM90_TMA_LOAD, typename B::SmemAtom, void,
      cute::identity>;
  using Collective = detail::Collective<Stock, Instruction, A, B, kGrouped, kPromote>;
};

}  // namespace evt::sm90
