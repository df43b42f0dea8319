// Brings the tiles of a or b into the stages of an SM90 main loop.
//
// TMA writes the zeros past an operand's last row more slowly than it loads rows. So boxes that lie
// wholly there are skipped, and where rows run along k, the last box has the height of what is
// left. The rest of a stage then holds anything, and so do its sums, which are padding. Past the
// end of k, TMA's zeros are needed, and are kept.
#pragma once

#include "stage.hpp"

namespace evt::sm90 {

// With `kFromAnyRow` a tile need not start at a multiple of `kRows`, so the last box cannot be
// fitted.
template <class Element, Major kMajor, int kRows, int kDepth, bool kFromAnyRow = false>
class Loader : public Stage<Element, kMajor, kRows, kDepth> {
  using Base = Stage<Element, kMajor, kRows, kDepth>;
  static constexpr bool kIsKMajor = Base::kIsKMajor, kFitsLastBox = kIsKMajor && !kFromAnyRow;
  static constexpr int kLine = Base::kLine;

  // Those of one tile. Whatever does not change along k is worked out ahead, since one thread has
  // to keep up with the main loop.
  class Boxes {
   public:
    CUTLASS_DEVICE Boxes(Loader const& loader, int row, int l)
        : row_(row),
          l_(l),
          left_(min(max(loader.rows_ - row, 0), kRows)),
          map_(kFitsLastBox && 0 < left_ && left_ < kRows ? loader.last_ : loader.whole_) {}

    // How many arrive in each stage, from whichever block.
    CUTLASS_DEVICE unsigned bytes() const {
      constexpr unsigned kUnit = kFitsLastBox ? 1 : kIsKMajor ? kRows : kLine;
      return (left_ + kUnit - 1) / kUnit * kUnit * kDepth * Base::kSize;
    }

    CUTLASS_DEVICE void prefetch_descriptors() const { map_.prefetch(); }

    template <class Copy>
    CUTLASS_DEVICE void for_boxes(int k, Copy const& copy) const {
      CUTLASS_PRAGMA_UNROLL
      for (int strip = 0; strip < Base::kStrips; ++strip) {
        if ((kIsKMajor ? 0 : strip * kLine) >= left_) break;
        copy(map_, {(kIsKMajor ? k : row_) + strip * kLine, kIsKMajor ? row_ : k, l_},
             strip * Base::kStripBytes);
      }
    }

   private:
    int row_, l_, left_;
    TensorMap<3> const& map_;
  };

  TensorMap<3> whole_, last_;

 public:
  using Feed = sm90::Feed<Boxes, kDepth, Base::kStageBytes>;
  // TMA faults on a box that starts off a multiple of 16 bytes.
  static constexpr int kRowAlignment = kIsKMajor ? 1 : 16 / Base::kSize;

  Eviction eviction;

  Status describe(Operand const& operand, int rows, Problem const& problem) {
    rows_ = rows;
    EVT_TRY(Base::describe_boxes(whole_, operand, rows, kRows, problem));
    if (!kFitsLastBox || rows % kRows == 0) return kSuccess;
    return Base::describe_boxes(last_, operand, rows, rows % kRows, problem);
  }

  // For the tile that starts at `first`.
  CUTLASS_HOST_DEVICE Source source(int first, int row) const {
    return {0, first + row < rows_ ? first + row : -1};
  }

 private:
  int rows_;
};

}  // namespace evt::sm90
