// Brings the tiles of a or b into the stages of an SM90 main loop, and tells wgmma where they lie.
//
// TMA writes the zeros past an operand's last row more slowly than it loads rows. So boxes that lie
// wholly there are skipped, and where rows run along k, the last box has the height of what is
// left. The rest of a stage then holds anything, and so do its sums, which are padding. Past the
// end of k, TMA's zeros are needed, and are kept.
#pragma once

#include "tma.hpp"

namespace evt::sm90 {

// The axis along which an operand is contiguous: k, or the one that it shares with the result.
enum class Major { kK, kMN };

// The blocks of a cluster that need the same tile. They take turns to load a step for all of them.
struct Sharers {
  unsigned count, own_turn;
  uint16_t ranks;  // A bit for each.
};

// "Rows" are a's rows or b's columns, and a tile has `kRows` of them. With `kFromAnyRow` it need
// not start at a multiple of that, so the last box cannot be fitted.
template <class Element, Major kMajor, int kRows, int kDepth, bool kFromAnyRow = false>
class Loader {
  static constexpr bool kIsKMajor = kMajor == Major::kK, kFitsLastBox = kIsKMajor && !kFromAnyRow;
  static constexpr int kSize = kSizeOf<Element>;

  // A stage is a row of strips, one box each. A strip's lines are as long as the swizzle.
  static constexpr int kLength = kIsKMajor ? kDepth : kRows, kLines = kIsKMajor ? kRows : kDepth;
  static constexpr int kLineBytes = kLength * kSize % 128 ? 64 : 128, kLine = kLineBytes / kSize;
  static constexpr int kStrips = kLength / kLine, kStripBytes = kLines * kLineBytes;
  static_assert(kLength % kLine == 0 && kLines % 8 == 0,
                "a strip is whole patterns of the swizzle");

 public:
  static constexpr int kStageBytes = kStrips * kStripBytes;
  static constexpr int kInstructions = kDepth * kSize / 32;  // Along a stage's depth.
  // TMA faults on a box that starts off a multiple of 16 bytes.
  static constexpr int kRowAlignment = kIsKMajor ? 1 : 16 / kSize;

  Status describe(Operand const& operand, int rows, Problem const& problem, bool is_read_once) {
    rows_ = rows;
    eviction_ = is_read_once ? Eviction::kFirst : Eviction::kNormal;
    Mode modes[] = {{kIsKMajor ? problem.k : rows, 1, kLine},
                    {kIsKMajor ? rows : problem.k, operand.stride, kLines},
                    {problem.l, operand.batch_stride, 1}};
    constexpr bool kIsFloat = std::is_same_v<Element, float>;
    EVT_TRY((whole_.template describe<Element, kIsFloat>(operand.data, modes)));
    if (!kFitsLastBox || rows % kRows == 0) return kSuccess;
    modes[1].box = rows % kRows;
    return last_.template describe<Element, kIsFloat>(operand.data, modes);
  }

  // One tile. Whatever does not change along k is worked out ahead, since one thread has to keep up
  // with the main loop.
  class Feed {
   public:
    CUTLASS_DEVICE Feed(Loader const& loader, int row, int l, Sharers sharers)
        : row_(row),
          l_(l),
          left_(min(max(loader.rows_ - row, 0), kRows)),
          sharers_(sharers),
          eviction_(loader.eviction_),
          map_(kFitsLastBox && 0 < left_ && left_ < kRows ? loader.last_ : loader.whole_) {}

    // How many arrive in each stage, from whichever block.
    CUTLASS_DEVICE unsigned bytes() const {
      constexpr unsigned kUnit = kFitsLastBox ? 1 : kIsKMajor ? kRows : kLine;
      return (left_ + kUnit - 1) / kUnit * kUnit * kDepth * kSize;
    }

    // For each step in turn.
    CUTLASS_DEVICE void load(int step, unsigned stage, Barrier const& barrier) {
      for_boxes(step, [&](int const(&corner)[3], int offset) {
        if (sharers_.count > 1) {
          map_.multicast(corner, stage + offset, barrier, sharers_.ranks, eviction_);
        } else {
          map_.load(corner, stage + offset, barrier, eviction_);
        }
      });
    }

    // Readies the descriptor, and has L2 fetch the first steps of what no other cluster reads.
    CUTLASS_DEVICE void prefetch(int first_step, int steps) {
      map_.prefetch();
      if (eviction_ != Eviction::kFirst) return;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < min(steps, kPrefetchedBytes / kStageBytes); ++i) {
        for_boxes(first_step + i, [&](int const(&corner)[3], int) { map_.prefetch(corner); });
      }
    }

   private:
    static constexpr int kPrefetchedBytes = 128 << 10;

    template <class Copy>
    CUTLASS_DEVICE void for_boxes(int step, Copy const& copy) {
      bool const is_own = turn_ == sharers_.own_turn;
      if (++turn_ == sharers_.count) turn_ = 0;
      if (!is_own) return;
      int const k = step * kDepth;
      CUTLASS_PRAGMA_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        if ((kIsKMajor ? 0 : strip * kLine) >= left_) break;
        copy({(kIsKMajor ? k : row_) + strip * kLine, kIsKMajor ? row_ : k, l_},
             strip * kStripBytes);
      }
    }

    int row_, l_, left_;
    Sharers sharers_;
    unsigned turn_ = 0;
    Eviction eviction_;
    TensorMap<3> const& map_;
  };

  // Where a row of a stage starts, for a multiple of 64.
  CUTLASS_DEVICE static unsigned row_offset(int row) {
    return kIsKMajor ? row * kLineBytes : row / kLine * kStripBytes;
  }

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

 private:
  TensorMap<3> whole_, last_;
  Eviction eviction_;
  int rows_;
};

}  // namespace evt::sm90
