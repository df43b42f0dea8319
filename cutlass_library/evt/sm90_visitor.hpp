// evt's ops and DAGs as nodes of the visitor trees of SM90 and SM100.
#pragma once

// clang-format off: CUTLASS's headers rely on those before them.
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/detail.hpp>
#include <cutlass/epilogue/fusion/sm90_callbacks_tma_warpspecialized.hpp>
// clang-format on

#include "dag.hpp"

namespace evt::sm90 {

namespace fusion = cutlass::epilogue::fusion;

// The strides of CUTLASS's nodes, along (m, n, l).
using RowMajor = cute::Stride<int64_t, cute::_1, int64_t>;
using ColumnMajor = cute::Stride<cute::_1, int64_t, int64_t>;
// Those of a along (m, k, l), and of b along (n, k, l).
using KMajor = RowMajor;
using MNMajor = ColumnMajor;

// What the tilings of both architectures have in common. `kThreads` share an epilogue's tile, and
// work through it subtile by subtile, with m in the inner loop.
template <class TileShape_, class EpilogueTile_, int kThreads, bool kGrouped>
struct Subtiles {
  using TileShape = TileShape_;
  using EpilogueTile = EpilogueTile_;

  static constexpr int kTileRows = cute::size<0>(TileShape{});
  static constexpr int kTileColumns = cute::size<1>(TileShape{});
  static constexpr int kSubtileRows = cute::size<0>(EpilogueTile{});
  static constexpr int kSubtileColumns = cute::size<1>(EpilogueTile{});
  static constexpr int kRowSlots = kTileRows / kSubtileRows, kColumnSlots = 1;
  static constexpr int kBandsPerTile = kThreads / 32;
  static constexpr bool kIsGrouped = kGrouped;

  // A group's tiles start at any row, so its scheduler gives the row in place of the tile's number.
  template <class TileCoord>
  CUTLASS_DEVICE static Site tile_site(TileCoord const& tile, int thread) {
    int const m = cute::get<0>(tile), n = cute::get<1>(tile);
    __builtin_assume(m >= 0 && n >= 0);
    return {cute::get<3>(tile), kGrouped ? m : m * kTileRows, n * kTileColumns, 0, 0, false, false,
            m * kBandsPerTile + thread / 32, n};
  }

  CUTLASS_DEVICE static Site subtile_site(Site site, int epi_m, int epi_n) {
    site.row += epi_m * kSubtileRows;
    site.column += epi_n * kSubtileColumns;
    site.row_slot = epi_m;
    site.ends_rows = epi_n == kTileColumns / kSubtileColumns - 1;
    site.ends_columns = epi_m == kRowSlots - 1;
    return site;
  }
};

// Moves a site from a subtile's corner to a thread's first element.
template <class Tiling>
CUTLASS_DEVICE Site thread_site(Site site, int thread) {
  site.row += Tiling::first_row(thread);
  site.column += Tiling::first_column(thread);
  return site;
}

// All that a node needs if it has no workspace and loads nothing through the producer warp.
template <class Arguments_, class Params_ = Arguments_>
struct NodeBase {
  using Arguments = Arguments_;
  using Params = Params_;
  struct SharedStorage {};

  template <class ProblemShape>
  static Params to_underlying_arguments(ProblemShape const&, Arguments const& args, void*) {
    return args;
  }
  template <class ProblemShape>
  static bool can_implement(ProblemShape const&, Arguments const&) {
    return true;
  }
  template <class ProblemShape>
  static size_t get_workspace_size(ProblemShape const&, Arguments const&) {
    return 0;
  }
  template <class ProblemShape>
  static cutlass::Status initialize_workspace(ProblemShape const&, Arguments const&, void*,
                                              cudaStream_t, cutlass::CudaHostAdapter* = nullptr) {
    return cutlass::Status::kSuccess;
  }

  CUTLASS_DEVICE bool is_producer_load_needed() const { return false; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }

  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(Args const&) {
    return fusion::EmptyProducerLoadCallbacks{};
  }
};

template <class Tiling, class Op>
struct Node : NodeBase<typename Op::Arguments> {
  using Params = typename Op::Arguments;
  using typename NodeBase<Params>::SharedStorage;

  Params const* params;

  CUTLASS_HOST_DEVICE Node() {}
  CUTLASS_HOST_DEVICE Node(Params const& params, SharedStorage const&) : params(&params) {}

  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    Params const* params;
    Site first;
    typename Op::template State<Tiling> state;

    template <class Accumulators, class... Inputs>
    CUTLASS_DEVICE auto visit(Accumulators const&, int, int epi_m, int epi_n,
                              Inputs const&... inputs) {
      static_assert(Accumulators::kElements == Tiling::kRows * Tiling::kColumns,
                    "the Tiling must be that of the collective epilogue");
      return Op::visit(*params, state, Tiling::subtile_site(first, epi_m, epi_n), inputs...);
    }
  };

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    Site const tile = Tiling::tile_site(args.tile_coord_mnkl, args.thread_idx);
    return Callbacks{{}, params, thread_site<Tiling>(tile, args.thread_idx), {}};
  }
};

template <class... Steps>
struct Dag : fusion::Sm90VisitorImpl<typename Steps::Node...> {
  using Base = fusion::Sm90VisitorImpl<typename Steps::Node...>;
  using Base::Base;

  template <class Members>
  struct Callbacks : Members {
    template <class Accumulators>
    CUTLASS_DEVICE auto visit(Accumulators const& acc, int epi_v, int epi_m, int epi_n) {
      return run_steps<Steps...>([&](auto step, auto const&... inputs) {
        return cute::get<step>(this->callbacks_tuple).visit(acc, epi_v, epi_m, epi_n, inputs...);
      });
    }
  };

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    auto members = Base::template get_consumer_store_callbacks<kReferenceSrc>(args);
    return Callbacks<decltype(members)>{members};
  }
};

// The root where no result is D. The collective still sizes a buffer by `ElementAux`, and wants
// values of that type.
template <class Tiling, class Tree>
struct WithoutD : Dag<Step<Tree>, Step<Node<Tiling, Value<uint8_t>>>> {
  using ElementAux = uint8_t;
  using Dag<Step<Tree>, Step<Node<Tiling, Value<uint8_t>>>>::Dag;
};

// CUTLASS's TMA nodes, with the stages, layouts and copy instructions that suit the tiling.
template <class Tiling, class Element, class Stride>
using AuxLoad = fusion::Sm90AuxLoad<Tiling::kLoadStages, typename Tiling::EpilogueTile, Element,
                                    Stride, typename Tiling::template SmemAtom<Element, Stride>,
                                    typename Tiling::template LoadOp<Element, Stride>,
                                    16 / sizeof(Element), /*EnableNullptr=*/false>;

template <class Tiling, class Element, class Stride>
using AuxStore =
    fusion::Sm90AuxStore<Tiling::kStoreStages, typename Tiling::EpilogueTile, Element,
                         cutlass::FloatRoundStyle::round_to_nearest, Stride,
                         typename Tiling::template SmemAtom<Element, Stride>,
                         typename Tiling::template StoreOp<Element, Stride>, 16 / sizeof(Element),
                         /*EnableNullptr=*/false>;

}  // namespace evt::sm90
