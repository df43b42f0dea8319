// Brings b into the stages in runs of columns, each of which may come from anywhere: from far
// apart in one tensor, or from several tensors that stand side by side.
//
// A run is a few neighbouring columns, which TMA moves as one box. Where far columns meet, a run of
// first partners is followed by the run of their second ones. Both then have their sums in the same
// thread, and `Tile::sum_for` hands them to the epilogue in turns. So the tree sees ordinary pairs,
// and no value moves. evt/ir/pairing.py has the same order for the graph's views.
#pragma once

#include "stage.hpp"

namespace evt::sm90 {

// An *order* tells the column of b at which a run of the stages starts, given `2 * pair + parity`
// or a plain column, in a product that is n wide.
struct InOrder {
  static constexpr bool kPairs = false;
  CUTLASS_HOST_DEVICE static constexpr int source(int column, int) { return column; }
};

// Column j pairs up with column j + n / 2.
struct Halves {
  static constexpr bool kPairs = true;
  CUTLASS_HOST_DEVICE static constexpr int source(int column, int n) {
    return column / 2 + column % 2 * (n / 2);
  }
};

// In each period, the first `kDistance` columns pair up with the next as many, and the first half
// of the rest with its second half.
template <int kDistance, int kPeriod>
struct Apart {
  static constexpr bool kPairs = true;
  CUTLASS_HOST_DEVICE static constexpr int source(int column, int) {
    int const pair = column % kPeriod / 2, start = column / kPeriod * kPeriod;
    return pair < kDistance ? start + pair + column % 2 * kDistance
                            : start + pair + kDistance + column % 2 * (kPeriod / 2 - kDistance);
  }
};

// Where columns pair up, a run of first partners is followed by the run of their second ones. The
// Layout of `Order::kPairedRuns` then takes the sums in turns from the two. A run that reaches past
// the product's edge brings whatever lies there, or zeros, and those sums are padding.
template <class Element, Major kMajor, int kColumns, int kDepth, int kRun, class Columns,
          int kParts = 1>
class RunLoader : public Stage<Element, kMajor, kColumns, kDepth, kRun> {
  using Base = Stage<Element, kMajor, kColumns, kDepth, kRun>;
  static constexpr bool kIsKMajor = Base::kIsKMajor;
  static constexpr int kRuns = kColumns / kRun, kTogether = Columns::kPairs ? 2 : 1;
  static_assert(kRun % 8 == 0 && kColumns % (kTogether * kRun) == 0 && kParts <= kMaxParts);
  static_assert(kIsKMajor || kRun == Base::kLine, "along n, a run is one strip");

  TensorMap<3> maps_[kParts];
  int starts_[kParts], n_;

 public:
  // Those of one tile.
  class Boxes {
   public:
    CUTLASS_HOST_DEVICE Boxes(RunLoader const& loader, int column, int l) : loader_(loader), l_(l) {
      int const left = loader.n_ - column, span = kTogether * kRun;
      count_ = left > 0 ? least((left + span - 1) / span * kTogether, kRuns) : 0;
      CUTLASS_PRAGMA_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        int const first = column + run / kTogether * span + run % kTogether;
        int const source = Columns::source(first, loader.n_);
        parts_ |= unsigned(loader.part_of(source)) << 4 * run;
        columns_[run] = source - loader.starts_[part(run)];
      }
    }

    // How many arrive in each stage, from whichever block.
    CUTLASS_HOST_DEVICE unsigned bytes() const { return count_ * kRun * kDepth * Base::kSize; }

    CUTLASS_DEVICE void prefetch_descriptors() const {
      CUTLASS_PRAGMA_UNROLL
      for (int run = 0; run < least(kRuns, kTogether); ++run) {
        if (run < count_) loader_.maps_[part(run)].prefetch();
      }
    }

#pragma nv_exec_check_disable
    template <class Copy>
    CUTLASS_HOST_DEVICE void for_boxes(int k, Copy const& copy) const {
      CUTLASS_PRAGMA_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        if (run >= count_) break;
        CUTLASS_PRAGMA_UNROLL
        for (int strip = 0; strip < (kIsKMajor ? Base::kStrips : 1); ++strip) {
          int const column = columns_[run], deep = k + strip * Base::kLine;
          copy(loader_.maps_[part(run)], {kIsKMajor ? deep : column, kIsKMajor ? column : k, l_},
               strip * Base::kStripBytes + Base::row_offset(run * kRun));
        }
      }
    }

   private:
    static_assert(kRuns <= 8, "the loading warp has few registers");

    CUTLASS_HOST_DEVICE int part(int run) const { return kParts > 1 ? parts_ >> 4 * run & 15 : 0; }

    RunLoader const& loader_;
    int l_, count_, columns_[kRuns];
    unsigned parts_ = 0;  // Four bits for each run.
  };

  using Feed = sm90::Feed<Boxes, kDepth, Base::kStageBytes>;

  static constexpr int kPartCount = kParts;

  Eviction eviction;

  CUTLASS_HOST_DEVICE static constexpr unsigned row_for(unsigned own) {
    unsigned const span = kTogether * kRun;
    return own / span * span + own % kTogether * kRun + own % span / kTogether;
  }

  // For the tile that starts at `first`.
  CUTLASS_HOST_DEVICE Source source(int first, unsigned row) const {
    unsigned const span = kTogether * kRun;
    int const own = first + row / span * span + row % kRun * kTogether + row % span / kRun;
    int const column = Columns::source(own, n_), part = part_of(column);
    return {part, own < n_ ? column - starts_[part] : -1};
  }

  // Says only how wide the parts are.
  void arrange(Problem const& problem) {
    n_ = problem.n;
    for (int i = 0, start = 0; i < kParts; start += problem.parts[i++].columns) starts_[i] = start;
  }

  Status describe(Operand const& whole, int columns, Problem const& problem) {
    arrange(problem);
    for (int i = 0; i < kParts; ++i) {
      auto const [part, width] = kParts > 1 ? problem.parts[i] : PartOfB{whole, columns};
      // TMA describes no empty tensor, and no run comes from one.
      if (width > 0) EVT_TRY(Base::describe_boxes(maps_[i], part, width, kRun, problem));
    }
    return kSuccess;
  }

 private:
  CUTLASS_HOST_DEVICE int part_of(int column) const {
    int part = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 1; i < kParts; ++i) part += column >= starts_[i];
    return part;
  }
};

}  // namespace evt::sm90
