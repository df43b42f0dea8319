// The Tiling of CUTLASS's SM90 collective epilogue, for a kernel of your own.
#pragma once

#include "collective.hpp"
#include "layout.hpp"

namespace evt::sm90 {

// The epilogue tile has 128 rows for a cooperative kernel, and 64 for the others. The stages are
// the collective epilogue's StagesC and StagesD: a node with fewer would race, silently.
template <class TileShape, class EpilogueTile, int kLoadStages_, int kStoreStages_>
struct Tiling : CollectiveTiling<TileShape, EpilogueTile, 2 * cute::size<0>(EpilogueTile{})>,
                Layout<Order::kStraight, cute::size<1>(EpilogueTile{})> {
  static constexpr int kLoadStages = kLoadStages_, kStoreStages = kStoreStages_;
};

}  // namespace evt::sm90
