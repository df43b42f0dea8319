// Where a tile of a or b lies in a stage of an SM90 main loop, and how wgmma is told so.
#pragma once

#include "tma.hpp"

namespace evt::sm90 {

// The axis along which an operand is contiguous: k, or the one that it shares with the result.
enum class Major { kK, kMN };

// Where a row of a stage comes from: which part of the operand, and which row of that, or -1.
struct Source {
  int part, row;
};

// What a stage has of an operand without scales.
struct NoScales {
  static constexpr int kUnit = 256;
  CUTLASS_HOST_DEVICE float factor(int, unsigned, unsigned) const { return 1; }
};

// A warp's part in copying the tile that starts at the row `first`.
struct Chore {
  int l, first;
  int end;  // From this row on, the tile is padding.
  int warp, warps;
};

// A loader's copier brings what TMA cannot. All lanes of each copying warp run it.
struct NoCopier {
  template <class Loader>
  CUTLASS_DEVICE NoCopier(Loader const&, Chore const&) {}
  CUTLASS_DEVICE void copy(int /*step*/, unsigned /*stage*/, unsigned /*scales*/) const {}
};

// "Rows" are a's rows or b's columns, and a tile has `kRows` of them. A stage is a row of strips,
// whose lines are as long as the swizzle. No line holds more than `kRun` rows.
template <class Element, Major kMajor, int kRows, int kDepth, int kRun = kRows>
class Stage {
 protected:
  static constexpr bool kIsKMajor = kMajor == Major::kK;
  static constexpr int kSize = kSizeOf<Element>;

  static constexpr int kLength = kIsKMajor ? kDepth : kRows, kLines = kIsKMajor ? kRows : kDepth;
  static constexpr int kLongestLine = kIsKMajor ? kDepth : kRun;
  static constexpr int kLineBytes = kLongestLine * kSize % 128 ? 64 : 128;
  static constexpr int kLine = kLineBytes / kSize;
  static constexpr int kStrips = kLength / kLine, kStripBytes = kLines * kLineBytes;
  static_assert(kLongestLine % kLine == 0 && kLines % 8 == 0,
                "a strip is whole patterns of the swizzle");

  // A box is one strip wide. Where rows run along k, it has `box_rows` of them.
  static Status describe_boxes(TensorMap<3>& map, Operand const& operand, int rows, int box_rows,
                               Problem const& problem) {
    Mode const modes[] = {{kIsKMajor ? problem.k : rows, 1, kLine},
                          {kIsKMajor ? rows : problem.k, operand.stride, kIsKMajor ? box_rows : kLines},
                          {problem.l, operand.batch_stride, 1}};
    return map.describe<Element, std::is_same_v<Element, float>>(operand.data, modes);
  }

 public:
  using Scales = NoScales;
  using Copier = NoCopier;
  static constexpr bool kGathers = false;
  static constexpr int kPartCount = 1, kStageRows = kRows;
  static constexpr int kStageBytes = kStrips * kStripBytes;
  static constexpr int kInstructions = kDepth * kSize / 32;  // Along a stage's depth.

  // Where a row of a stage starts, for one that starts a pattern of the swizzle.
  CUTLASS_HOST_DEVICE static constexpr unsigned row_offset(int row) {
    return kIsKMajor ? row * kLineBytes : row / kLine * kStripBytes;
  }

  // Where any byte of a row lies, if rows run along k. The swizzle moves whole 16 bytes.
  CUTLASS_HOST_DEVICE static constexpr unsigned offset_of(unsigned row, unsigned byte) {
    unsigned const swizzle = row * kLineBytes / 128 % (kLineBytes / 16) * 16;
    return byte / kLineBytes * kStripBytes + row * kLineBytes + (byte % kLineBytes ^ swizzle);
  }

  // The row of a stage that holds this row or column of the tile.
  CUTLASS_HOST_DEVICE static constexpr unsigned row_for(unsigned own) { return own; }

  // wgmma's descriptor for the i-th instruction along k, where the stages start at `address`.
  CUTLASS_DEVICE static uint64_t descriptor(unsigned address, unsigned stage, int row, int i) {
    int const offset = kIsKMajor ? i * 32 / kLineBytes * kStripBytes + i * 32 % kLineBytes
                                 : i * 32 / kSize * kLineBytes;
    // The fields count 16 bytes: the start, and the steps to the next strip and the next 8 lines.
    unsigned const first = (address & 0x3ffff) / 16 | (kIsKMajor ? 1 : kStripBytes / 16) << 16;
    unsigned const low = first + stage * (kStageBytes / 16) + (row_offset(row) + offset) / 16;
    constexpr uint64_t kHigh = 8 * kLineBytes / 16 | uint64_t{kLineBytes == 128 ? 1 : 2} << 30;
    return kHigh << 32 | low;
  }
};

// The blocks of a cluster that need the same tile. They take turns to load a step for all of them.
struct Sharers {
  unsigned count, own_turn;
  uint16_t ranks;  // A bit for each.
};

// Fills stages with the boxes that `Boxes::for_boxes(k, copy)` lists, in this block's turns.
template <class Boxes, int kDepth, int kStageBytes>
class Feed : public Boxes {
 public:
  template <class Loader>
  CUTLASS_DEVICE Feed(Loader const& loader, int row, int l, Sharers sharers)
      : Boxes(loader, row, l), sharers_(sharers), eviction_(loader.eviction) {}

  // For each step in turn.
  CUTLASS_DEVICE void load(int step, unsigned stage, Barrier const& barrier) {
    in_turn(step, [&](TensorMap<3> const& map, int const(&corner)[3], int offset) {
      if (sharers_.count > 1) {
        map.multicast(corner, stage + offset, barrier, sharers_.ranks, eviction_);
      } else {
        map.load(corner, stage + offset, barrier, eviction_);
      }
    });
  }

  // Readies the descriptors, and has L2 fetch the first steps of what no other cluster reads.
  CUTLASS_DEVICE void prefetch(int first_step, int steps) {
    Boxes::prefetch_descriptors();
    if (eviction_ != Eviction::kFirst) return;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < min(steps, kPrefetchedBytes / kStageBytes); ++i) {
      in_turn(first_step + i,
              [&](TensorMap<3> const& map, int const(&corner)[3], int) { map.prefetch(corner); });
    }
  }

 private:
  static constexpr int kPrefetchedBytes = 128 << 10;

  template <class Copy>
  CUTLASS_DEVICE void in_turn(int step, Copy const& copy) {
    bool const is_own = turn_ == sharers_.own_turn;
    if (++turn_ == sharers_.count) turn_ = 0;
    if (is_own) Boxes::for_boxes(step * kDepth, copy);
  }

  Sharers sharers_;
  unsigned turn_ = 0;
  Eviction eviction_;
};

}  // namespace evt::sm90
