// Brings chosen rows of a into the stages. TMA cannot gather, so the copying warp does it, with
// eight neighbouring lanes on each line of 128 bytes.
#pragma once

#include "stage.hpp"

namespace evt::sm90 {

template <class Element, int kRows, int kDepth, class Index>
class GatherLoader : public Stage<Element, Major::kK, kRows, kDepth> {
  using Base = Stage<Element, Major::kK, kRows, kDepth>;

 public:
  static constexpr bool kGathers = true;
  static constexpr int kRowAlignment = 1;

  // TMA has nothing to do.
  struct Feed {
    CUTLASS_DEVICE Feed(GatherLoader const&, int, int, Sharers) {}
    CUTLASS_DEVICE unsigned bytes() const { return 0; }
    CUTLASS_DEVICE void load(int, unsigned, Barrier const&) {}
    CUTLASS_DEVICE void prefetch(int, int) {}
  };

  class Copier {
   public:
    CUTLASS_DEVICE Copier(GatherLoader const& loader, int first, int) : loader_(loader) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kEach; ++i) rows_[i] = loader.source(first, 32 * i + threadIdx.x % 32).row;
    }

    CUTLASS_DEVICE void copy(int step, unsigned stage, unsigned) const {
      constexpr int kLanes = Base::kLineBytes / 16;  // On one row.
      unsigned const lane = threadIdx.x % 32;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int strip = 0; strip < Base::kStrips; ++strip) {
        unsigned const byte = strip * Base::kLineBytes + lane % kLanes * 16;
        int const at = step * kDepth * Base::kSize + byte;
        char const* const column = loader_.data_ + at;
        unsigned const count = at < loader_.row_bytes_ ? loader_.count_ : 0;
        CUTLASS_PRAGMA_UNROLL
        for (int first = 0; first < kRows; first += 32 / kLanes) {
          int const row = __shfl_sync(0xffffffff, rows_[first / 32], first % 32 + lane / kLanes);
          // The swizzle repeats every 8 rows, so most of an offset is a constant.
          unsigned const to = Base::offset_of(first % 8 + lane / kLanes, byte);
          copy_async<16>(stage + to + Base::row_offset(first / 8 * 8),
                         column + int64_t{row} * loader_.stride_, unsigned(row) < count);
        }
      }
    }

   private:
    static constexpr int kEach = (kRows + 31) / 32;

    GatherLoader const& loader_;
    int rows_[kEach];
  };

  Eviction eviction;

  Status describe(Operand const& operand, int rows, Problem const& problem) {
    EVT_REQUIRE(is_size(operand.stride * Base::kSize) && is_size(int64_t{problem.k} * Base::kSize),
                "the rows of a gathered a must lie less than 2 GiB apart");
    EVT_REQUIRE(problem.k * Base::kSize % 16 == 0,
                "the rows of a gathered a must be a multiple of 16 bytes long");
    data_ = static_cast<char const*>(operand.data);
    indices_ = static_cast<Index const*>(problem.gather.rows);
    stride_ = int(operand.stride) * Base::kSize;
    row_bytes_ = problem.k * Base::kSize;
    rows_ = rows;
    count_ = problem.gather.count;
    return kSuccess;
  }

  // For the tile that starts at `first`.
  CUTLASS_HOST_DEVICE Source source(int first, int row) const {
    Index const index = first + row < rows_ ? indices_[first + row] : -1;
    return {0, 0 <= index && index < count_ ? int(index) : -1};
  }

 private:
  char const* data_;
  Index const* indices_;
  int stride_, row_bytes_;  // In bytes.
  int rows_, count_;
};

}  // namespace evt::sm90
