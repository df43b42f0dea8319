// The Tiling of evt's SM90 kernel, and its twins of the three CUTLASS nodes that a tree is made of.
//
// The originals bring in CuTe, which would make a build four times as long.
#pragma once

#include "layout.hpp"
#include "visitor.hpp"

namespace evt::sm90 {

namespace detail {

// As in `Sm90EVT`, the root comes last in the arguments.
template <class Order, class Root, class... Inputs>
struct TreeOf;

template <int... kIndices, class Root, class... Inputs>
struct TreeOf<Indices<kIndices...>, Root, Inputs...> {
  using Type = Dag<Step<Inputs>..., Step<Root, From<kIndices>...>>;
};

}  // namespace detail

// A node that has nothing to keep, and whose callbacks do the work.
template <class Callbacks>
struct Leaf : NodeBase<Op::Arguments> {
  CUTLASS_HOST_DEVICE Leaf() {}
  CUTLASS_HOST_DEVICE Leaf(Params const&, SharedStorage const&) {}

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const&) {
    return Callbacks{};
  }
};

// What the host hands to each `visit`: a fragment of the sums, with that of C beside it.
template <class Sums, class Source>
struct Accumulators : Sums {
  Source source;
};

struct FetchSums : ConsumerCallbacks {
  template <class Sums, class Source>
  CUTLASS_DEVICE Sums visit(Accumulators<Sums, Source> const& acc, int, int, int) {
    return acc;
  }
};

struct FetchSource : ConsumerCallbacks {
  template <class Sums, class Source>
  CUTLASS_DEVICE Source visit(Accumulators<Sums, Source> const& acc, int, int, int) {
    return acc.source;
  }
};

// Each warp group runs the tree by itself, so its part of the block's tile is the tree's tile. A
// subtile is one band of it, `kSubtileWidth` of the instruction's width at a time. A tree that
// loads nothing through shared memory has no load stages, and likewise for stores. A group's first
// tile starts at a multiple of `kRowAlignment`.
template <class Tile, int kSubtileWidth, int kLoadStages_, int kStoreStages_, bool kGrouped = false,
          int kRowAlignment_ = 1>
struct WarpGroupTiling
    : Subtiles<Tile::kPartRows, Tile::kPartColumns, Tile::kIsSwapped ? kSubtileWidth : 64,
               Tile::kIsSwapped ? 64 : kSubtileWidth>,
      Layout<Tile::kOrder, kSubtileWidth> {
  static constexpr int kLoadStages = kLoadStages_, kStoreStages = kStoreStages_;
  static constexpr int kRowBands = Tile::kIsSwapped ? 1 : 4,
                       kColumnBands = Tile::kIsSwapped ? 4 : 1;
  static constexpr bool kIsGrouped = kGrouped, kIsSwapped = Tile::kIsSwapped;
  static constexpr int kRowAlignment = kRowAlignment_;

  template <class T, int kSize>
  using Array = evt::Array<T, kSize>;
  template <class Root, class... Inputs>
  using Sm90EVT = typename detail::TreeOf<IndicesBelow<sizeof...(Inputs)>, Root, Inputs...>::Type;
  using Sm90AccFetch = Leaf<FetchSums>;
  template <class Element>
  using Sm90SrcFetch = Leaf<FetchSource>;

  CUTLASS_DEVICE static constexpr int sum_for(int i) { return Tile::sum_for(i); }

  // The arguments of the callbacks.
  struct Args {
    int l, row, column;
    int thread_idx;
    int first_row, end_row;  // Of the tile's group.
  };

  CUTLASS_DEVICE static Site tile_site(Args const& args) {
    __builtin_assume(args.row >= 0);
    // The mask changes nothing. It lets the compiler see which columns lie in the same head.
    int const column = args.column & (0x7fffffff & -(Tile::kPartColumns & -Tile::kPartColumns));
    int const warp = unsigned(args.thread_idx) / 32;
    return {args.l,
            args.row,
            column,
            0,
            0,
            false,
            false,
            (args.row / Tile::kPartRows + (kGrouped ? args.l : 0)) * kRowBands + warp % kRowBands,
            column / Tile::kPartColumns * kColumnBands + warp % kColumnBands,
            {kGrouped, args.first_row, args.end_row}};
  }

  // The host's own store rounds it.
  template <class Element, class Input>
  CUTLASS_DEVICE static Input as_d(Input const& input) {
    return input;
  }
};

}  // namespace evt::sm90
