// Which points a launch works on. Generated code derives its `Sizes` from one of these.
#pragma once

#include <cutlass/cutlass.h>

#include <cstdint>

namespace evt {

struct Extent {
  int rows, columns;

  CUTLASS_DEVICE bool has(int row, int column) const { return row < rows && column < columns; }
  // Whether a tile of batch entry or group `l` is the one that writes a point.
  CUTLASS_DEVICE bool owns(int, int row, int column) const { return has(row, column); }
  // Where the rows of batch entry or group `l` end, and whether a row is above them.
  CUTLASS_DEVICE int end_of(int) const { return rows; }
  CUTLASS_DEVICE bool is_above(int, int) const { return false; }
};

// The rows of a grouped product. Whatever the offsets hold, no group reaches outside the rows.
template <class Offset>
struct GroupedExtent : Extent {
  Offset const* offsets;  // Where each group ends. Null in a finisher, which knows no groups.

  CUTLASS_DEVICE int end_of(int group) const {
    return group < 0 ? 0 : int(min(max(offsets[group], Offset{0}), Offset{rows}));
  }
  CUTLASS_DEVICE bool is_above(int group, int row) const { return row < end_of(group - 1); }
  CUTLASS_DEVICE bool owns(int group, int row, int column) const {
    return (offsets ? end_of(group - 1) <= row && row < end_of(group) : row < rows) &&
           column < columns;
  }
};

}  // namespace evt
