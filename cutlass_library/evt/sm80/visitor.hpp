// evt's ops and DAGs as nodes of SM80's visitor trees.
#pragma once

// clang-format off: CUTLASS's headers rely on those before them.
#include <cute/tensor.hpp>
#include <cutlass/arch/memory.h>
#include <cutlass/gemm_coord.h>
#include <cutlass/numeric_conversion.h>
#include <cutlass/epilogue/threadblock/default_thread_map_tensor_op.h>
#include <cutlass/epilogue/threadblock/fusion/visitors.hpp>
// clang-format on

#include "../core/dag.hpp"

namespace evt::sm80 {

namespace visitor = cutlass::epilogue::threadblock;

// Accumulators pass through shared memory, and come back as runs of 8 columns of one row.
// With stream-K, a block may run a single step of a tile, so no reduction spans steps.
template <class TileShape_, class WarpShape_, int kEpilogueStages, bool kStreamK_ = false>
struct Tiling {
  using TileShape = TileShape_;
  using WarpShape = WarpShape_;
  // The element only shapes the thread map; each node has its own type.
  using ThreadMap =
      visitor::OutputTileThreadLayout<TileShape, WarpShape, cutlass::half_t, 8, kEpilogueStages>;

  template <class T, int kSize>
  using Array = cutlass::Array<T, kSize>;

  static constexpr bool kStreamK = kStreamK_;
  static constexpr int kTileRows = TileShape::kM, kTileColumns = TileShape::kN;
  static constexpr int kRows = 1, kColumns = 8, kRun = 8;
  static constexpr int kRowLanes = ThreadMap::Base::Detail::kAccessWidth - 1;
  static constexpr int kRowSlots = 1, kColumnSlots = ThreadMap::Iterations::kColumn;
  static constexpr int kSteps = ThreadMap::Count::kTile, kWarps = ThreadMap::kThreads / 32;
  static constexpr int kRowBands = kWarps * (kStreamK ? kSteps : 1), kColumnBands = 1;

  CUTLASS_HOST_DEVICE static constexpr int index(int, int c) { return c; }
  CUTLASS_HOST_DEVICE static constexpr int row_offset(int) { return 0; }
  CUTLASS_HOST_DEVICE static constexpr int column_offset(int c) { return c; }
};

template <class Tiling, class Op>
struct Node {
  using Arguments = typename Op::Arguments;
  using Params = Arguments;
  struct SharedStorage {};

  template <class ProblemShape>
  static Params to_underlying_arguments(ProblemShape const&, Arguments const& args, void*) {
    return args;
  }
  template <class ProblemShape>
  static size_t get_workspace_size(ProblemShape const&, Arguments const&) {
    return 0;
  }

  Params const* params;

  CUTLASS_HOST_DEVICE Node() {}
  CUTLASS_HOST_DEVICE Node(Params const& params, SharedStorage const&) : params(&params) {}

  template <class Coordinates>
  struct Callbacks : visitor::EmptyCallbacks {
    Params const* params;
    Coordinates coordinates;
    cutlass::gemm::GemmCoord tile;
    int warp;
    typename Op::template State<Tiling> state;

    template <class Accumulators, class... Inputs>
    CUTLASS_DEVICE auto visit(int step, int row, int column, int, Accumulators const&,
                              Inputs const&... inputs) {
      auto const point = coordinates(0, column, row, step);
      int const m = cute::get<0>(point), n = cute::get<1>(point);
      __builtin_assume(m >= 0 && n >= 0);
      bool const ends_rows = column == Tiling::kColumnSlots - 1;
      bool const ends_columns = row == Tiling::ThreadMap::Iterations::kRow - 1 &&
                                (Tiling::kStreamK || step == Tiling::kSteps - 1);
      int const band =
          tile.m() * Tiling::kRowBands + (Tiling::kStreamK ? step * Tiling::kWarps : 0) + warp;
      Site const site{tile.k(), m, n, 0, column, ends_rows, ends_columns, band, tile.n()};
      return Op::visit(*params, state, site, inputs...);
    }
  };

  template <class ProblemShape>
  CUTLASS_DEVICE auto get_callbacks(cutlass::gemm::GemmCoord tile, int thread, ProblemShape shape) {
    auto const coordinates = cute::group_modes<3, 6>(
        Tiling::ThreadMap::partition(cute::make_identity_tensor(shape), thread, tile));
    return Callbacks<std::decay_t<decltype(coordinates)>>{
        {}, params, coordinates, tile, thread / 32, {}};
  }
};

template <class... Steps>
struct Dag : visitor::VisitorImpl2x<typename Steps::Node...> {
  using Base = visitor::VisitorImpl2x<typename Steps::Node...>;
  using Base::Base;

  template <class Members>
  struct Callbacks : Members {
    template <class Accumulators>
    CUTLASS_DEVICE auto visit(int step, int row, int column, int fragment, Accumulators const& acc) {
      return run_steps<Steps...>([&](auto at, auto const&... inputs) {
        return cute::get<decltype(at)::kIndex>(this->callbacks_tuple)
            .visit(step, row, column, fragment, acc, inputs...);
      });
    }
  };

  template <class ProblemShape>
  CUTLASS_DEVICE auto get_callbacks(cutlass::gemm::GemmCoord tile, int thread, ProblemShape shape) {
    auto members = Base::get_callbacks(tile, thread, shape);
    return Callbacks<decltype(members)>{members};
  }
};

}  // namespace evt::sm80
