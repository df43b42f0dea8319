// The order in which clusters take the tiles of one product.
//
// They walk down panels that are a few clusters wide, so that those at work at one time share rows
// of a and columns of b in L2. The last panel may be narrower.
#pragma once

#include <cutlass/cutlass.h>

#include <cstdint>

namespace evt {

struct Panels {
  int width;     // In clusters.
  bool along_n;  // Whether they run along n, and so are `width` clusters of rows high.
};

struct TileIndex {
  int m, n;
};

// The clusters that cover a product. With `kTurns` each is two blocks, one above the other. On an
// odd last row of tiles it turns, and its blocks lie side by side, so that neither is left without
// work.
template <int kClusterM_, int kClusterN_, bool kTurns_>
struct Cover {
  static constexpr int kClusterM = kClusterM_, kClusterN = kClusterN_;
  static constexpr bool kTurns = kTurns_;
  static_assert(!kTurns || (kClusterM == 2 && kClusterN == 1));

  bool has_odd_row;
  int down, across;  // Those that are not turned.

  CUTLASS_HOST_DEVICE static Cover of(unsigned tile_rows, unsigned tile_columns) {
    bool const is_odd = kTurns && tile_rows % 2;
    return {is_odd, int((tile_rows - is_odd + kClusterM - 1) / kClusterM),
            int((tile_columns + kClusterN - 1) / kClusterN)};
  }

  CUTLASS_HOST_DEVICE static bool is_turned(int tile_row, int tile_rows) {
    return kTurns && (tile_row | 1) == tile_rows;
  }

  CUTLASS_HOST_DEVICE int64_t size() const {
    return int64_t{down} * across + (has_odd_row ? (across + 1) / 2 : 0);
  }
};

// For an order that is made on the device and used once.
struct PlainDivisor {
  int divisor;

  CUTLASS_HOST_DEVICE int div(int dividend) const { return unsigned(dividend) / divisor; }
};

// Divides by multiplying, exactly for every dividend from 0 to 2^31 - 1.
struct FastDivisor {
  int divisor;
  unsigned multiplier = 0, shift = 31;

  CUTLASS_HOST_DEVICE FastDivisor(int divisor = 1) : divisor(divisor) {
    while (int64_t{1} << (shift - 31) < divisor) ++shift;
    multiplier = unsigned(((uint64_t{1} << shift) + divisor - 1) / divisor);
  }

  CUTLASS_HOST_DEVICE int div(int dividend) const {
    return int(uint64_t{multiplier} * unsigned(dividend) >> shift);
  }
};

// The loads of the next tile wait for `at`, and with a short k a real division costs some percent.
// The cover's size must fit in an int.
template <class Cover, class Divisor = FastDivisor>
class TileOrder {
 public:
  TileOrder() = default;
  CUTLASS_HOST_DEVICE TileOrder(Cover const& cover, Panels panels)
      : cover_(cover), along_n_(panels.along_n) {
    int const breadth = along_n_ ? cover.down : cover.across;
    length_ = along_n_ ? cover.across : cover.down;
    // Turned clusters end each panel that runs along m. Otherwise they follow the last panel.
    turned_ = cover.has_odd_row && !along_n_ ? (panels.width + 1) / 2 : 0;
    int const width = turned_ ? 2 * turned_ : panels.width;
    full_panels_ = breadth / width;
    last_width_ = breadth % width;
    by_panel_ = Divisor{full_panels_ ? width * length_ + turned_ : int(cover.size())};
    by_width_ = Divisor{width};
    by_last_width_ = Divisor{last_width_ ? last_width_ : 1};
  }

  // The tile of the block at `block` in the cluster that has the given position.
  CUTLASS_HOST_DEVICE TileIndex at(int position, TileIndex block) const {
    int const panel = by_panel_.div(position), within = position - panel * by_panel_.divisor;
    bool const is_full = panel < full_panels_;
    int const width = is_full ? by_width_.divisor : last_width_;
    if (int const beyond = within - width * length_; Cover::kTurns && beyond >= 0) {
      return {2 * cover_.down, 2 * (panel * turned_ + beyond) + block.m};
    }
    int const line = is_full ? by_width_.div(within) : by_last_width_.div(within);
    // Every other panel runs backwards, and so starts with what is still in L2.
    int const along = panel & 1 ? length_ - 1 - line : line;
    int const beside = panel * by_width_.divisor + within - line * width;
    return {(along_n_ ? beside : along) * Cover::kClusterM + block.m,
            (along_n_ ? along : beside) * Cover::kClusterN + block.n};
  }

 private:
  Cover cover_;
  bool along_n_;
  int length_, turned_, full_panels_, last_width_;
  Divisor by_panel_, by_width_, by_last_width_;
};

}  // namespace evt
