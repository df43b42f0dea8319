// Where a thread's values lie in an SM90 subtile: the parts of a Tiling that follow from wgmma.
//
// Warp w has the left operand's rows 16w to 16w + 15. Of each 8 rows of the right operand, a thread
// has four sums: two neighbours for the left row lane / 4, and the same two for 8 rows further.
#pragma once

#include "../core/fragment.hpp"
#include "tile.hpp"

namespace evt::sm90 {

// A subtile is `kWidth` rows of the right operand wide. `kRowRun` is to rows what `kRun` is to
// columns. With `kIsInMatrices`, each two elements are a lane's share of an 8×8 matrix.
template <Order kOrder, int kWidth>
struct Layout;

template <int kWidth>
struct Layout<Order::kStraight, kWidth> {
  static constexpr int kRows = 2, kColumns = kWidth / 4, kRun = 2, kRowRun = 1, kRowLanes = 0b00011;
  static constexpr bool kIsInMatrices = true;

  CUTLASS_HOST_DEVICE static constexpr int index(int r, int c) { return c / 2 * 4 + r * 2 + c % 2; }
  CUTLASS_HOST_DEVICE static constexpr int row_offset(int r) { return 8 * r; }
  CUTLASS_HOST_DEVICE static constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }
  CUTLASS_DEVICE static int first_row(unsigned thread) {
    return thread / 32 * 16 + thread % 32 / 4;
  }
  CUTLASS_HOST_DEVICE static int first_column(unsigned thread) { return thread % 4 * 2; }

  // Puts the sums, as wgmma leaves them, in this layout.
  template <class Sums>
  CUTLASS_DEVICE static void arrange(Sums&) {}
};

// The two neighbours that a thread has of a run, with their partners from the next run, are four
// columns in a row. `Tile::sum_for` picks them, so no value moves.
template <int kWidth>
struct Layout<Order::kPairedRuns, kWidth> : Layout<Order::kStraight, kWidth> {
  static constexpr int kRun = 4;
  static constexpr bool kIsInMatrices = false;

  CUTLASS_HOST_DEVICE static constexpr int index(int r, int c) { return c / 4 * 8 + r * 4 + c % 4; }
  CUTLASS_HOST_DEVICE static constexpr int column_offset(int c) { return c / 4 * 16 + c % 4; }
  CUTLASS_HOST_DEVICE static int first_column(unsigned thread) { return thread % 4 * 4; }
};

template <int kWidth>
struct Layout<Order::kSwapped, kWidth> {
  using Straight = Layout<Order::kStraight, kWidth>;
  static constexpr int kRows = kWidth / 4, kColumns = 2, kRun = 1, kRowRun = 2, kRowLanes = 0b11100;
  static constexpr bool kIsInMatrices = true;

  CUTLASS_HOST_DEVICE static constexpr int index(int r, int c) { return Straight::index(c, r); }
  CUTLASS_HOST_DEVICE static constexpr int row_offset(int r) { return Straight::column_offset(r); }
  CUTLASS_HOST_DEVICE static constexpr int column_offset(int c) { return Straight::row_offset(c); }
  CUTLASS_DEVICE static int first_row(unsigned thread) { return Straight::first_column(thread); }
  CUTLASS_DEVICE static int first_column(unsigned thread) { return Straight::first_row(thread); }

  template <class Sums>
  CUTLASS_DEVICE static void arrange(Sums&) {}
};

// Lanes four apart have the columns j and j + 8, and j + 1 and j + 9. After trading one sum of each
// row, the first has j and j + 1, and the second j + 8 and j + 9.
template <int kWidth>
struct Layout<Order::kSwappedInPairs, kWidth> : Layout<Order::kSwapped, kWidth> {
  using Swapped = Layout<Order::kSwapped, kWidth>;
  static constexpr int kRun = 2;
  static constexpr bool kIsInMatrices = false;

  CUTLASS_HOST_DEVICE static constexpr int index(int r, int c) { return 2 * r + c; }
  CUTLASS_HOST_DEVICE static constexpr int column_offset(int c) { return c; }
  CUTLASS_DEVICE static int first_column(unsigned thread) {
    return thread / 32 * 16 + thread % 32 / 8 * 2 + thread / 4 % 2 * 8;
  }

  template <class Sums>
  CUTLASS_DEVICE static void arrange(Sums& sums) {
    Sums const given = sums;
    bool const is_second = threadIdx.x / 4 % 2;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Swapped::kRows; ++r) {
      auto const near = given[Swapped::index(r, 0)], far = given[Swapped::index(r, 1)];
      auto const traded = __shfl_xor_sync(0xffffffff, is_second ? near : far, 4);
      sums[index(r, 0)] = is_second ? traded : near;
      sums[index(r, 1)] = is_second ? far : traded;
    }
  }
};

}  // namespace evt::sm90
