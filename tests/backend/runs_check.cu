// Follows each column of b through the run loader, wgmma's layout and the epilogue's, on the host.
// For each kernel it prints which part, and which column of it, arrives at each column n.
#include <cstdio>
#include <vector>

#include "evt/sm90/layout.hpp"
#include "evt/sm90/run_loader.hpp"

using namespace evt::sm90;

template <Major kMajor, int kColumns, int kRun, class Columns, int kParts>
void follow(int const (&widths)[kParts]) {
  constexpr int kDepth = 128, kSubtile = 32;
  constexpr Order kOrder = Columns::kPairs ? Order::kPairedRuns : Order::kStraight;
  using Loader = RunLoader<uint16_t, kMajor, kColumns, kDepth, kRun, Columns, kParts>;
  using Own = Layout<kOrder, kSubtile>;
  using Sums = Layout<Order::kStraight, kColumns>;

  evt::Problem problem{};
  for (int i = 0; i < kParts; ++i) problem.n += problem.parts[i].columns = widths[i];
  Loader loader;
  loader.arrange(problem);
  struct Source {
    int part = -1, column = -1;
  };
  std::vector<Source> arrived(problem.n);
  for (int first = 0; first < problem.n + kColumns; first += kColumns) {
    Source stage[kColumns];
    unsigned bytes = 0;
    typename Loader::Boxes const boxes(loader, first, 0);
    boxes.for_boxes(0, [&](TensorMap<3> const& map, int const(&corner)[3], int offset) {
      constexpr bool kAlongK = kMajor == Major::kK;
      bytes += kRun * (kAlongK ? 128 : kDepth * 2);
      int const part = &map - reinterpret_cast<TensorMap<3> const*>(&loader);
      for (int row = 0; row < kColumns; row += kRun) {
        if (offset != Loader::row_offset(row)) continue;
        for (int i = 0; i < kRun; ++i) stage[row + i] = {part, corner[kAlongK] + i};
      }
    });
    if (bytes != boxes.bytes()) __builtin_trap();

    for (int thread = 0; thread < 4; ++thread) {
      for (int subtile = 0; subtile < kColumns / kSubtile; ++subtile) {
        for (int r = 0; r < Own::kRows; ++r) {
          for (int c = 0; c < Own::kColumns; ++c) {
            int const own = subtile * Own::kRows * Own::kColumns + Own::index(r, c);
            int const sum = Tile<64, kColumns, kDepth, Schedule::kPingpong, kOrder, kRun>::sum_for(own);
            int const held = sum / 4 * 2 + sum % 2;
            if (Sums::index(r, held) != sum) __builtin_trap();
            int const n = first + subtile * kSubtile + Own::first_column(thread) + Own::column_offset(c);
            if (n < problem.n) arrived[n] = stage[Sums::first_column(thread) + Sums::column_offset(held)];
          }
        }
      }
    }
  }
  for (auto const [part, column] : arrived) std::printf("%d:%d ", part, column);
  std::printf("\n");
}

int main() {
  follow<Major::kK, 256, 32, Halves>({1000});
  follow<Major::kMN, 128, 32, Halves>({496});
  follow<Major::kK, 192, 32, Halves>({250, 250});
  follow<Major::kK, 128, 32, Apart<64, 128>>({512, 128, 128});
  follow<Major::kK, 128, 16, Apart<48, 128>>({384});
  follow<Major::kK, 64, 8, Apart<16, 80>>({160, 80});
  follow<Major::kK, 64, 8, InOrder>({24, 80, 401});
  follow<Major::kMN, 160, 32, InOrder>({96, 0, 200});
}
