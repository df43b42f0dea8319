// What evt's own nodes have in common on every architecture.
//
// An *op* is a node's logic. It sees a fragment, the values that one thread holds during one
// visit, through a Tiling, which says where in the tile each of them lies:
//
//   kRows, kColumns    the fragment is a small matrix, with its element (r, c) at index(r, c)
//   row_offset(r), column_offset(c)      that element's distance from the fragment's first
//   kRun               this many of its columns in a row are neighbours, aligned to kRun
//   kLanesPerRow       this many neighbouring lanes hold the neighbouring runs of a row
//   kRowSlots, kColumnSlots              how many sets of rows, or columns, are under way at once
//
// `sm80::Node` and `sm90::Node` turn an op into a visitor node, and `Finisher` runs ops directly.
#pragma once

#include <cutlass/array.h>
#include <cutlass/numeric_conversion.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

#include "math.hpp"

namespace evt {

// Where a visit takes place.
struct Site {
  int l, row, column;  // Of the fragment's first element.
  int row_slot, column_slot;
  bool ends_rows;     // The thread sees no more of these rows in this tile,
  bool ends_columns;  // or of these columns.
  int band;           // Numbers the sets of rows that one warp reduces together.
  int tile_column;
};

// One point for each thread.
struct PointTiling {
  static constexpr int kRows = 1, kColumns = 1, kRun = 1, kLanesPerRow = 1;
  static constexpr int kRowSlots = 1, kColumnSlots = 1;
  CUTLASS_HOST_DEVICE static constexpr int index(int, int) { return 0; }
  CUTLASS_HOST_DEVICE static constexpr int row_offset(int) { return 0; }
  CUTLASS_HOST_DEVICE static constexpr int column_offset(int) { return 0; }
};

template <class T, class Tiling>
using Fragment = cutlass::Array<T, Tiling::kRows * Tiling::kColumns>;

// The type in which arithmetic on a T is done. Booleans travel between nodes as 0 and 1.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>,
                                std::conditional_t<sizeof(T) == 8, int64_t, int32_t>, float>;

// Floats round to nearest even. Integers are already in range.
template <class To, class From, int kSize>
CUTLASS_DEVICE cutlass::Array<To, kSize> convert(cutlass::Array<From, kSize> const& values) {
  if constexpr (std::is_same_v<To, From>) {
    return values;
  } else if constexpr (std::is_integral_v<To> || kSize == 1) {
    cutlass::Array<To, kSize> converted;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSize; ++i) converted[i] = To(From(values[i]));
    return converted;
  } else if constexpr (!std::is_same_v<To, float> && !std::is_same_v<From, float>) {
    return convert<To>(convert<float>(values));
  } else {
    return cutlass::NumericArrayConverter<To, From, kSize>{}(values);
  }
}

template <class T, int kSize>
CUTLASS_DEVICE auto widen(cutlass::Array<T, kSize> const& values) {
  return convert<Wide<T>>(values);
}

// The defaults for an op. It also has a static `visit(arguments, state, site, inputs...)`.
struct Op {
  struct Arguments {};
  template <class Tiling>
  struct State {};  // Lives for one tile.
};

}  // namespace evt
