// Which tile each block of the persistent SM90 kernel computes next.
//
// A scheduler's `Params` are arranged on the host. On the device, every warp that needs the block's
// jobs has a scheduler of its own, and all of them give the same sequence.
//
// CUTLASS's schedulers compute the padding of their last panel and of an odd last row of tiles. Its
// grouped kernel needs arrays of pointers, with which several nodes do not work.
#pragma once

#include "../core/launch.hpp"
#include "../core/sizes.hpp"
#include "loader.hpp"
#include "stream_k_split.hpp"
#include "tile_order.hpp"

namespace evt::sm90 {

// The blocks along m and n that share their loads. Ranks run down its columns.
template <int kDown_, int kAcross_>
struct Cluster {
  static constexpr int kDown = kDown_, kAcross = kAcross_, kBlocks = kDown * kAcross;
  using Cover = evt::Cover<kDown, kAcross, /*kTurns=*/kDown == 2 && kBlocks == 2>;

  CUTLASS_DEVICE static unsigned own() { return blockIdx.x / kBlocks; }
  CUTLASS_DEVICE static unsigned rank() { return blockIdx.x % kBlocks; }
  CUTLASS_DEVICE static TileIndex block() { return {int(rank() % kDown), int(rank() / kDown)}; }

  CUTLASS_DEVICE static Sharers in_row() {
    constexpr int kFirstRow = ((1 << kBlocks) - 1) / ((1 << kDown) - 1);
    return {kAcross, rank() / kDown, uint16_t(kFirstRow << rank() % kDown)};
  }
  CUTLASS_DEVICE static Sharers in_column() {
    return {kDown, rank() % kDown, uint16_t(((1 << kDown) - 1) << rank() / kDown * kDown)};
  }
};

// Some steps along k of one tile. A block at a cluster's edge may get a tile that is all padding.
struct Job {
  int l, row, column;
  int first_step, steps;   // There is no more work once `steps` is not positive.
  int first_row, end_row;  // Those of the product, or of the tile's group.
  bool is_turned;          // Its cluster is, as tile_order.hpp describes.
};

// Panels are `kWidth` clusters wide and run along the axis `kAxis`, 'm' or 'n'. What is 0 is chosen
// at launch.
template <int kWidth, char kAxis>
struct Raster {
  // Panels run along the shorter axis, whose operand has the best chance to stay in L2 from one to
  // the next. But where one panel along m covers the product, that was measured to be faster.
  static Panels panels(int m, int n, int cluster_columns) {
    int const along_m = kWidth ? kWidth : cluster_columns <= 160 ? 16 : 8;
    bool const is_along_n = kAxis ? kAxis == 'n' : along_m * cluster_columns < n && n < m;
    return {!is_along_n ? along_m : kWidth ? kWidth : 8, is_along_n};
  }
};

template <class Cover, class Tile>
CUTLASS_HOST_DEVICE Cover cover(unsigned rows, unsigned columns) {
  return Cover::of((rows + Tile::kRows - 1) / Tile::kRows,
                   (columns + Tile::kColumns - 1) / Tile::kColumns);
}

// For a batch of products of one size. With `kSplits`, the last wave's tiles are split along k.
template <class Tile, class Cluster_, class Raster, bool kSplits_>
class DenseScheduler {
  using Clusters = typename Cluster_::Cover;

 public:
  using Cluster = Cluster_;
  static constexpr bool kSplits = kSplits_, kIsGrouped = false;

  struct Params {
    Shares shares;
    FastDivisor by_batch;
    TileOrder<Clusters> order;
    int rows;

    // `clusters` are those that the card holds at once. It is lowered to those that have work.
    Status arrange(Problem const& problem, int& clusters, TileCost cost, int) {
      Clusters const all = cover<Clusters, Tile>(problem.m, problem.n);
      EVT_REQUIRE(is_size(all.size()) && is_size(all.size() * problem.l),
                  "the product has too many tiles");
      unsigned const tiles = unsigned(all.size() * problem.l);
      int const depth = int(ceil_div(problem.k, Tile::kDepth));
      shares =
          kSplits ? Shares::of(tiles, clusters, depth, cost) : Shares::none(tiles, clusters, depth);
      by_batch = int(all.size());
      order = {all, Raster::panels(problem.m, problem.n, Tile::kColumns * Cluster::kAcross)};
      rows = problem.m;
      clusters = shares.clusters;
      return kSuccess;
    }
  };

  CUTLASS_DEVICE explicit DenseScheduler(Params const& params) : params_(params) {}

  CUTLASS_DEVICE Job next() {
    Shares shares = params_.shares;
    if (!kSplits) shares.sharers = 0;  // As it is, but now the compiler knows.
    Piece const piece = shares.piece(Cluster::own(), round_++);
    if (piece.count <= 0) return {};
    int const l = params_.by_batch.div(piece.tile);
    auto const [m, n] =
        params_.order.at(piece.tile - l * params_.by_batch.divisor, Cluster::block());
    int const tile_rows = (unsigned(params_.rows) + Tile::kRows - 1) / Tile::kRows;
    return {l,
            m * Tile::kRows,
            n * Tile::kColumns,
            piece.start,
            piece.count,
            0,
            params_.rows,
            Clusters::is_turned(m, tile_rows)};
  }

 private:
  Params const& params_;
  int round_ = 0;
};

// For a grouped product, whose tiles follow from offsets on the device.
template <class Tile, class Cluster_, class Raster, class Offset>
class GroupedScheduler {
  using Clusters = typename Cluster_::Cover;

 public:
  using Cluster = Cluster_;
  static constexpr bool kSplits = false, kIsGrouped = true;

  struct Params {
    GroupedExtent<Offset> extent;
    Panels panels;
    int groups, depth;
    int row_alignment;  // A group's first tile starts at a multiple of this power of two.

    Status arrange(Problem const& problem, int& clusters, TileCost, int alignment) {
      // Each group may start, and end, in a part of a cluster's rows.
      int64_t const most = cover<Clusters, Tile>(problem.m, problem.n).size() +
                           cover<Clusters, Tile>(1, problem.n).size() * 2 * problem.l;
      EVT_REQUIRE(is_size(most), "the product has too many tiles");
      *this = {{{problem.m, problem.n}, static_cast<Offset const*>(problem.offsets)},
               Raster::panels(problem.m / problem.l, problem.n, Tile::kColumns * Cluster::kAcross),
               problem.l,
               int(ceil_div(problem.k, Tile::kDepth)),
               alignment};
      clusters = least(clusters, int(most));
      return kSuccess;
    }
  };

  CUTLASS_DEVICE explicit GroupedScheduler(Params const& params) : params_(params) {}

  // By all lanes of a warp. Each looks at one group, since a decoding step passes over most of them.
  CUTLASS_DEVICE Job next() {
    constexpr unsigned kAll = 0xffffffff;
    int const lane = threadIdx.x % 32;
    for (; first_group_ < params_.groups; first_group_ += 32) {
      int const group = first_group_ + lane, last = params_.groups - 1;
      int const start = params_.extent.end_of(min(group - 1, last));
      int const end = params_.extent.end_of(min(group, last));
      int const rows = end > start ? end - (start & -params_.row_alignment) : 0;
      unsigned const own = unsigned(clusters_of(rows).size());
      unsigned through = own;  // With those of the lanes before.
      CUTLASS_PRAGMA_UNROLL
      for (int apart = 1; apart < 32; apart *= 2) {
        unsigned const before = __shfl_up_sync(kAll, through, apart);
        if (lane >= apart) through += before;
      }
      if (unsigned const beyond = __ballot_sync(kAll, position_ < through)) {
        int const finder = __ffs(beyond) - 1;
        int const first_row = __shfl_sync(kAll, start, finder), end_row = __shfl_sync(kAll, end, finder);
        int const row = first_row & -params_.row_alignment;
        int const tile_rows = (unsigned(end_row - row) + Tile::kRows - 1) / Tile::kRows;
        TileOrder<Clusters, PlainDivisor> const order(clusters_of(end_row - row), params_.panels);
        auto const [m, n] =
            order.at(position_ - __shfl_sync(kAll, through - own, finder), Cluster::block());
        position_ += gridDim.x / Cluster::kBlocks;
        return {first_group_ + finder, row + m * Tile::kRows, n * Tile::kColumns, 0, params_.depth,
                first_row, end_row, Clusters::is_turned(m, tile_rows)};
      }
      position_ -= __shfl_sync(kAll, through, 31);
    }
    return {};
  }

 private:
  CUTLASS_DEVICE Clusters clusters_of(int rows) const {
    return cover<Clusters, Tile>(rows, params_.extent.columns);
  }

  Params const& params_;
  int first_group_ = 0;
  unsigned position_ = Cluster::own();  // Among the tiles of that group and those after it.
};

}  // namespace evt::sm90
