// A subtile's buffer in shared memory, as TMA lays it out, and how fragments get in and out of it.
#pragma once

#include "../ops/direct.hpp"
#include "ptx.hpp"

namespace evt::sm90 {

// The buffer has a line for each row, or with `kIsColumnMajor` for each column. Lines are cut into
// panels of at most 128 bytes, each of which is one box. `kWidth` columns share each element.
template <class Tiling, class Element, bool kIsColumnMajor, int kWidth>
struct BoxLayout {
  static constexpr int kSize = kSizeOf<Element>;
  static constexpr int kLines = kIsColumnMajor ? Tiling::kSubtileColumns : Tiling::kSubtileRows;
  static constexpr int kLength =
      kIsColumnMajor ? Tiling::kSubtileRows : Tiling::kSubtileColumns / kWidth;
  static constexpr int kLineBytes = least(kLength * kSize, 128), kLine = kLineBytes / kSize;
  static constexpr int kPanels = kLength / kLine, kPanelBytes = kLineBytes * kLines;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kLength % kLine == 0 && !(kLineBytes & (kLineBytes - 1)) && kLines % 8 == 0);

  template <int kStages>
  struct alignas(1024) Buffers {
    char stages[kStages][kBytes];
  };

  using Values = Fragment<Wide<Element>, Tiling>;

  CUTLASS_DEVICE static void read(char const* buffer, unsigned thread, Values& values) {
    if constexpr (kMovesMatrices) {
      for_matrices(buffer, thread, [&](unsigned address, int first, auto& pairs) {
        load_matrices<kTransposes>(address, pairs);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < int(sizeof(pairs)) / kSize; ++i) {
          values[first + i] = Run<Element, 2>{{pairs[i / 2]}}[i % 2];
        }
      });
    } else {
      for_runs(thread, [&](unsigned offset, int r, int c) {
        put_run<kWidth, Tiling>(values, r, c,
                                *reinterpret_cast<Run<Element, kRun> const*>(buffer + offset));
      });
    }
  }

  CUTLASS_DEVICE static void write(char* buffer, unsigned thread, Values const& values) {
    if constexpr (kMovesMatrices) {
      for_matrices(buffer, thread, [&](unsigned address, int first, auto& pairs) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < int(sizeof(pairs)) / 4; ++i) {
          pairs[i] = Run<Element, 2>::of([&](int j) { return values[first + 2 * i + j]; }).words[0];
        }
        store_matrices<kTransposes>(address, pairs);
      });
    } else {
      for_runs(thread, [&](unsigned offset, int r, int c) {
        *reinterpret_cast<Run<Element, kRun>*>(buffer + offset) =
            take_run<Element, kRun, Tiling, kWidth>(values, r, c);
      });
    }
  }

  CUTLASS_DEVICE static unsigned offset_of(unsigned line, unsigned element) {
    unsigned const byte = element * kSize,
                   swizzle = line * kLineBytes / 128 % (kLineBytes / 16) * 16;
    return byte / kLineBytes * kPanelBytes + line * kLineBytes + (byte % kLineBytes ^ swizzle);
  }

 private:
  static_assert(Tiling::kRun % kWidth == 0, "a thread must hold both columns of a pair");
  static constexpr int kRun = kIsColumnMajor ? 1 : least(Tiling::kRun / kWidth, 16 / kSize);
  static constexpr bool kMovesMatrices = Tiling::kIsInMatrices && kSize == 2 && kWidth == 1;
  // Whether a lane's two elements of a matrix lie in different lines.
  static constexpr bool kTransposes = kIsColumnMajor == (Tiling::kRun == 2);

  // Calls `move(offset, r, c)` for each run of a thread's fragment.
  template <class Move>
  CUTLASS_DEVICE static void for_runs(unsigned thread, Move const& move) {
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Tiling::kRows; ++r) {
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < Tiling::kColumns; c += kRun * kWidth) {
        unsigned const row = Tiling::first_row(thread) + Tiling::row_offset(r);
        unsigned const column = Tiling::first_column(thread) + Tiling::column_offset(c);
        move(kIsColumnMajor ? offset_of(column, row) : offset_of(row, column / kWidth), r, c);
      }
    }
  }

  // Calls `move(address, the fragment's first index, registers)` for four matrices at a time, and
  // for the two that may be left. layout.hpp says where they lie along wgmma's operands.
  template <class Move>
  CUTLASS_DEVICE static void for_matrices(char const* buffer, unsigned thread, Move const& move) {
    constexpr int kCount = Tiling::kRows * Tiling::kColumns;
    auto const address = [&](int first, unsigned matrix) {
      unsigned const left = thread / 32 * 16 + matrix % 2 * 8, right = 2 * first + matrix / 2 * 8;
      unsigned const line = thread % 8;
      return shared_address(buffer) + (kTransposes ? offset_of(line, left) + right * kLineBytes
                                                   : offset_of(left + line, right));
    };
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first + 8 <= kCount; first += 8) {
      uint32_t pairs[4];
      move(address(first, thread / 8 % 4), first, pairs);
    }
    if constexpr (kCount % 8) {
      uint32_t pairs[2];
      move(address(kCount - 4, thread / 8 % 2), kCount - 4, pairs);
    }
  }
};

}  // namespace evt::sm90
