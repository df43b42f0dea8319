// Walks tile orders as the kernel's clusters would. Prints the first that is wrong.

#include <cstdio>
#include <set>
#include <type_traits>
#include <utility>

#include "evt/sm90/tile_order.hpp"

template <int kDown, int kAcross, bool kTurns>
char const* fault_of(int rows, int columns, evt::Panels panels) {
  using Cover = evt::Cover<kDown, kAcross, kTurns>;
  Cover const cover = Cover::of(rows, columns);
  using Divisor = std::conditional_t<kAcross == 1, evt::FastDivisor, evt::PlainDivisor>;
  evt::TileOrder<Cover, Divisor> const order(cover, panels);
  std::set<std::pair<int, int>> taken;
  for (int position = 0; position < cover.size(); ++position) {
    evt::TileIndex const first = order.at(position, {0, 0});
    if (first.m < 0 || first.m >= rows || first.n < 0 || first.n >= columns) {
      return "a cluster has no work";
    }
    for (int block = 0; block < kDown * kAcross; ++block) {
      int const m = block % kDown, n = block / kDown;
      evt::TileIndex const tile = order.at(position, {m, n});
      bool const is_turned = Cover::is_turned(tile.m, rows);
      if (tile.m != first.m + (is_turned ? n : m) || tile.n != first.n + (is_turned ? m : n)) {
        return "a block is not where the main loop takes it to be";
      }
      if (tile.m >= rows || tile.n >= columns) continue;
      if (!taken.emplace(tile.m, tile.n).second) return "a tile is taken twice";
    }
  }
  if (kTurns && cover.size() != (rows * columns + 1) / 2) return "more than one block is idle";
  return int(taken.size()) == rows * columns ? nullptr : "a tile is left out";
}

bool divides_exactly(int divisor) {
  evt::FastDivisor const fast(divisor);
  int const last_multiple = INT32_MAX / divisor * divisor;
  for (int dividend : {0, divisor - 1, divisor, last_multiple - 1, last_multiple, INT32_MAX}) {
    if (fast.div(dividend) != dividend / divisor) return false;
  }
  return true;
}

int main() {
  for (int64_t divisor = 1; divisor <= INT32_MAX; divisor += 1 + divisor / 1000) {
    if (!divides_exactly(int(divisor))) return std::printf("wrong quotient by %d", int(divisor)), 1;
  }
  int walked = 0;
  for (auto check : {fault_of<2, 1, true>, fault_of<2, 1, false>, fault_of<1, 1, false>,
                     fault_of<1, 2, false>, fault_of<2, 2, false>, fault_of<4, 1, false>}) {
    for (int width : {1, 2, 3, 8, 64}) {
      for (int size = 0; size < 2 * 20 * 20; ++size, ++walked) {
        int const rows = size % 20 + 1, columns = size / 20 % 20 + 1;
        bool const along_n = size >= 20 * 20;
        if (auto const fault = check(rows, columns, {width, along_n})) {
          std::printf("%s: %d by %d tiles, width %d, along n %d", fault, rows, columns, width, along_n);
          return 1;
        }
      }
    }
  }
  std::printf("%d", walked);
}
