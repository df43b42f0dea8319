// CUTLASS's collective epilogues, of SM90 and SM100, as the host of a tree.
#pragma once

// clang-format off: CUTLASS's headers rely on those before them.
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/detail.hpp>
#include <cutlass/epilogue/fusion/sm90_callbacks_tma_warpspecialized.hpp>
// clang-format on

#include "visitor.hpp"

namespace evt::sm90 {

namespace fusion = cutlass::epilogue::fusion;

// The strides of CUTLASS's nodes, along (m, n, l).
using RowMajor = cute::Stride<int64_t, cute::_1, int64_t>;
using ColumnMajor = cute::Stride<cute::_1, int64_t, int64_t>;
// Those of a along (m, k, l), and of b along (n, k, l).
using KMajor = RowMajor;
using MNMajor = ColumnMajor;

// What the Tilings of both collectives have in common. `kThreads` share a tile.
template <class TileShape_, class EpilogueTile_, int kThreads>
struct CollectiveTiling : Subtiles<cute::size<0>(TileShape_{}), cute::size<1>(TileShape_{}),
                                   cute::size<0>(EpilogueTile_{}), cute::size<1>(EpilogueTile_{})> {
  using TileShape = TileShape_;
  using EpilogueTile = EpilogueTile_;
  static constexpr int kRowBands = kThreads / 32, kColumnBands = 1;
  static constexpr bool kIsGrouped = false;

  template <class T, int kSize>
  using Array = cutlass::Array<T, kSize>;
  template <class Root, class... Inputs>
  using Sm90EVT = fusion::Sm90EVT<Root, Inputs...>;
  using Sm90AccFetch = fusion::Sm90AccFetch;
  template <class Element>
  using Sm90SrcFetch = fusion::Sm90SrcFetch<Element>;

  template <class Args>
  CUTLASS_DEVICE static Site tile_site(Args const& args) {
    int const m = cute::get<0>(args.tile_coord_mnkl), n = cute::get<1>(args.tile_coord_mnkl);
    __builtin_assume(m >= 0 && n >= 0);
    return {cute::get<3>(args.tile_coord_mnkl),
            m * CollectiveTiling::kTileRows,
            n * CollectiveTiling::kTileColumns,
            0,
            0,
            false,
            false,
            m * kRowBands + args.thread_idx / 32,
            n};
  }

  template <class Element, class Input>
  CUTLASS_DEVICE static auto as_d(Input const& input) {
    constexpr int kSize = Input::kElements;
    Array<Wide<Element>, kSize> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = widen(input, i);
    return cutlass::NumericArrayConverter<Element, Wide<Element>, kSize>{}(values);
  }
};

}  // namespace evt::sm90
