// A block's tile, and how its two multiplying warp groups and their instructions cover it.
#pragma once

namespace evt::sm90 {

enum class Schedule {
  kCooperative,  // Each warp group has half of every tile.
  kPingpong,  // They take whole tiles in turn, so one's epilogue runs beside the other's main loop.
};

// An instruction takes 64 rows of its left operand, and any multiple of 8 of its right one.
enum class Order {
  kStraight,  // a is on the left.
  kSwapped,   // b is on the left, so a tile can have as few rows as m needs.
  // The same, and then lanes trade sums until each holds whole pairs of columns.
  kSwappedInPairs,
};

template <int kRows_, int kColumns_, int kDepth_, Schedule kSchedule, Order kOrder_>
struct Tile {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kDepth = kDepth_;
  static constexpr Order kOrder = kOrder_;
  static constexpr bool kIsSwapped = kOrder != Order::kStraight;
  static constexpr bool kIsPingpong = kSchedule == Schedule::kPingpong;
  static constexpr int kWarpGroups = kIsPingpong ? 1 : 2;  // That work on one tile.

  // A warp group's part is `kBands` instructions, one below the other, each `kWidth` wide.
  static constexpr int kBands = (kIsSwapped ? kColumns : kRows) / kWarpGroups / 64;
  static constexpr int kWidth = kIsSwapped ? kRows : kColumns;
  static constexpr int kPartRows = kIsSwapped ? kRows : kBands * 64;
  static constexpr int kPartColumns = kIsSwapped ? kBands * 64 : kColumns;
};

}  // namespace evt::sm90
