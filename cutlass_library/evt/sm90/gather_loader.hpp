// Brings chosen rows of a into the stages. TMA cannot gather, so the copying warps do it, with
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

  // The warps take turns on batches of 32 rows. A batch that is all padding is left as it is.
  class Copier {
   public:
    CUTLASS_DEVICE Copier(GatherLoader const& loader, Chore const& chore) : loader_(loader) {
      CUTLASS_PRAGMA_UNROLL
      for (int batch = 0; batch < kBatches; ++batch) {
        // The lanes that copy a row take its index from one of themselves.
        int const own = 32 * batch + threadIdx.x % kLanes * kAtOnce + threadIdx.x % 32 / kLanes;
        int const left = chore.end - chore.first;
        rows_[batch] = own < left ? loader.source(chore.first, own).row : -1;
        batches_ |= unsigned(batch % chore.warps == chore.warp && 32 * batch < left) << batch;
      }
    }

    CUTLASS_DEVICE void copy(int step, unsigned stage, unsigned) const {
      CUTLASS_PRAGMA_UNROLL
      for (int batch = 0; batch < kBatches; ++batch) {
        if (batches_ >> batch & 1) copy_batch(batch, step, stage);
      }
    }

   private:
    static constexpr int kBatches = (kRows + 31) / 32;
    static constexpr int kLanes = Base::kLineBytes / 16;  // On one row.
    static constexpr int kAtOnce = 32 / kLanes;           // Rows.

    CUTLASS_DEVICE void copy_batch(int batch, int step, unsigned stage) const {
      unsigned const lane = threadIdx.x % 32;
      // All shuffles come first, or each copy would wait for its own.
      int rows[kLanes];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = __shfl_sync(0xffffffff, rows_[batch], i, kLanes);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int strip = 0; strip < Base::kStrips; ++strip) {
        unsigned const byte = strip * Base::kLineBytes + lane % kLanes * 16;
        int const at = step * kDepth * Base::kSize + byte;
        char const* column = loader_.data_ + at;
        unsigned to = stage + Base::offset_of(lane / kLanes, byte);
        // Else the compiler takes these apart, and keeps the parts in the warp's few registers.
        asm volatile("" : "+l"(column), "+r"(to));
        unsigned const count = at < loader_.row_bytes_ ? loader_.count_ : 0;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          int const first = 32 * batch + i * kAtOnce;
          if (first >= kRows) break;
          // The swizzle repeats every 8 rows, and within those it only flips bits.
          copy_async<16>((to ^ Base::offset_of(first % 8, 0)) + Base::row_offset(first / 8 * 8),
                         column + int64_t{rows[i]} * loader_.stride_, unsigned(rows[i]) < count);
        }
      }
    }

    GatherLoader const& loader_;
    int rows_[kBatches];
    unsigned batches_ = 0;  // A bit for each that this warp copies.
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
