// A block's tile, and how its two multiplying warp groups and their instructions cover it.
#pragma once

#include <cutlass/cutlass.h>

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
  // a is on the left, and the partners of b's pairs come in runs, as in run_loader.hpp.
  kPairedRuns,
};

template <int kRows_, int kColumns_, int kDepth_, Schedule kSchedule, Order kOrder_, int kRun_ = 0>
struct Tile {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kDepth = kDepth_;
  static constexpr int kRun = kRun_;  // In columns, where b comes in runs.
  static constexpr Order kOrder = kOrder_;
  static constexpr bool kIsSwapped = kOrder == Order::kSwapped || kOrder == Order::kSwappedInPairs;
  static constexpr bool kIsPingpong = kSchedule == Schedule::kPingpong;
  static constexpr int kWarpGroups = kIsPingpong ? 1 : 2;  // That work on one tile.

  // A warp group's part is `kBands` instructions, one below the other, each `kWidth` wide.
  static constexpr int kBands = (kIsSwapped ? kColumns : kRows) / kWarpGroups / 64;
  static constexpr int kWidth = kIsSwapped ? kRows : kColumns;
  static constexpr int kPartRows = kIsSwapped ? kRows : kBands * 64;
  static constexpr int kPartColumns = kIsSwapped ? kBands * 64 : kColumns;

  // Which of a band's sums, as wgmma leaves them, the epilogue takes for its i-th.
  CUTLASS_HOST_DEVICE static constexpr int sum_for(int i) {
    if constexpr (kOrder == Order::kPairedRuns) {
      // A thread has four sums of each 8 columns of a stage, and eight values of each 8 pairs.
      constexpr int kEights = kRun / 8;
      int const pairs = i / 8, row = i / 4 % 2, neighbour = i / 2 % 2, parity = i % 2;
      return ((pairs / kEights * 2 + parity) * kEights + pairs % kEights) * 4 + row * 2 + neighbour;
    } else {
      return i;
    }
  }
};

}  // namespace evt::sm90
