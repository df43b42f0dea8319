// What evt's own nodes have in common on every architecture.
//
// An *op* is a node's logic. It sees a fragment, the values that one thread holds during one
// visit, through a Tiling, which says where in the tile each of them lies:
//
//   Array<T, kSize>    what holds a fragment on its way from node to node
//   kRows, kColumns    the fragment is a small matrix, with its element (r, c) at index(r, c)
//   row_offset(r), column_offset(c)      that element's distance from the fragment's first
//   kRun               this many of its columns in a row are neighbours, aligned to kRun
//   kRowLanes          the bits in which the numbers of lanes that hold the same rows differ
//   kRowSlots, kColumnSlots              how many sets of rows, or columns, are under way at once
//   kRowBands, kColumnBands              how many partial results a tile leaves for a column, or a row
//
// `sm80::Node` and `sm90::Node` turn an op into a visitor node, and `Finisher` runs ops directly.
#pragma once

#include "elements.hpp"

namespace evt {

// The rows of one group of a grouped product.
struct GroupSpan {
  bool is_known;
  int start, end;
};

// Where a visit takes place.
struct Site {
  int l, row, column;  // Of the fragment's first element.
  int row_slot, column_slot;
  bool ends_rows;     // The thread sees no more of these rows in this tile,
  bool ends_columns;  // or of these columns.
  // These number the sets of rows, and of columns, that one warp reduces together.
  int row_band, column_band;
  GroupSpan group{};  // Of the tile, in a grouped product's own kernel.
};

template <class T, int kSize>
struct Array {
  using Element = T;
  static constexpr int kElements = kSize;

  T values[kSize];

  CUTLASS_DEVICE T& operator[](int i) { return values[i]; }
  CUTLASS_DEVICE T const& operator[](int i) const { return values[i]; }
};

// One point for each thread.
struct PointTiling {
  template <class T, int kSize>
  using Array = evt::Array<T, kSize>;
  static constexpr int kRows = 1, kColumns = 1, kRun = 1, kRowLanes = 0;
  static constexpr int kRowSlots = 1, kColumnSlots = 1;
  CUTLASS_HOST_DEVICE static constexpr int index(int, int) { return 0; }
  CUTLASS_HOST_DEVICE static constexpr int row_offset(int) { return 0; }
  CUTLASS_HOST_DEVICE static constexpr int column_offset(int) { return 0; }
};

template <class T, class Tiling>
using Fragment = typename Tiling::template Array<T, Tiling::kRows * Tiling::kColumns>;

// The fragment whose element i is `value(i)`.
template <class Tiling, class Values>
CUTLASS_DEVICE auto make_fragment(Values const& value) {
  Fragment<Wide<decltype(value(0))>, Tiling> fragment;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < Tiling::kRows * Tiling::kColumns; ++i) fragment[i] = value(i);
  return fragment;
}

// CUTLASS's own nodes give fragments of the tensor's type.
template <class Input>
CUTLASS_DEVICE auto widen(Input const& input, int i) {
  using Element = typename Input::Element;
  return Wide<Element>(Element(input[i]));
}

// The defaults for an op. It also has a static `visit(arguments, state, site, inputs...)`.
struct Op {
  struct Arguments {};
  template <class Tiling>
  struct State {};  // Lives for one tile.
};

}  // namespace evt
