// Which points a launch works on. Generated code derives its `Sizes` from one of these.
#pragma once

#include <cstdint>

#include "fragment.hpp"

namespace evt {

struct Extent {
  int rows, columns;

  CUTLASS_DEVICE bool has(int row, int column) const { return row < rows && column < columns; }
  // Whether a site's tile is the one that writes a point.
  CUTLASS_DEVICE bool owns(Site const&, int row, int column) const { return has(row, column); }
  // Where the rows of its batch entry or group end, and whether a row is above them.
  CUTLASS_DEVICE int end_row(Site const&) const { return rows; }
  CUTLASS_DEVICE bool is_above(Site const&, int) const { return false; }
};

// The rows of a grouped product. Whatever the offsets hold, no group reaches outside the rows.
template <class Offset>
struct GroupedExtent : Extent {
  Offset const* offsets;  // Where each group ends. Null in a finisher, which knows no groups.

  CUTLASS_DEVICE int end_of(int group) const {
    return group < 0 ? 0 : int(min(max(offsets[group], Offset{0}), Offset{rows}));
  }

  // A tile knows its group. Loads of the offsets would each wait behind the tile's stores.
  CUTLASS_DEVICE GroupSpan group_of(Site const& site) const {
    if (site.group.is_known) return site.group;
    return {true, offsets ? end_of(site.l - 1) : 0, offsets ? end_of(site.l) : rows};
  }
  CUTLASS_DEVICE bool owns(Site const& site, int row, int column) const {
    return !is_above(site, row) && row < end_row(site) && column < columns;
  }
  CUTLASS_DEVICE int end_row(Site const& site) const { return group_of(site).end; }
  CUTLASS_DEVICE bool is_above(Site const& site, int row) const {
    return row < group_of(site).start;
  }
};

}  // namespace evt
