// Stream-K: how clusters share the tiles that are left over after the last full wave.
//
// The steps along k of those tiles are laid end to end, and cut into one even share for each
// sharer. A share is no longer than a tile is deep, so it lies in one tile or in two.
#pragma once

#include <cutlass/cutlass.h>

#include <cmath>

namespace evt {

// Some of the steps of one tile.
struct Piece {
  unsigned tile;
  int start, count;
};

// What decides how far splitting pays.
struct TileCost {
  int step;  // About how many cycles one step takes.
  int sums;  // How many a block hands over.
};

struct Shares {
  unsigned whole_tiles;
  int clusters;  // How many to launch.
  int depth;     // The steps of a tile.
  int shared_tiles = 0, sharers = 0;

  static Shares none(unsigned tiles, int clusters, int depth) {
    return {tiles, tiles < unsigned(clusters) ? int(tiles) : clusters, depth};
  }

  static Shares of(unsigned tiles, int clusters, int depth, TileCost cost) {
    constexpr int kMaxDepth = 1 << 16;  // Keeps `boundary` within an int.
    int const left = int(tiles % clusters);
    if (left == 0 || depth > kMaxDepth) return none(tiles, clusters, depth);

    // Cycles on an H100: until a tile's owner has any sums, and to add those of a helper.
    int const first = 3500, helper = cost.sums / 11 + 20;
    // Where tiles are not all cut at the same steps, a cluster both gives sums and adds some, and
    // no longer reads from L2 what the others do.
    int const uneven = cost.sums * 3 / 10 + 1000;
    auto const time = [&](int sharers) {
      int const handover = first + helper * ((sharers - 1) / left) + (sharers % left ? uneven : 0);
      return (left * depth + sharers - 1) / sharers * cost.step + handover;
    };

    // With more parts than this, adding them takes longer than they save.
    int parts = int(std::sqrt(depth * cost.step / helper));
    if (parts > depth) parts = depth;
    int sharers = left * (parts > clusters / left ? clusters / left : parts > 1 ? parts : 1);
    if (clusters <= left * parts && time(clusters) < time(sharers)) sharers = clusters;
    if (time(sharers) >= depth * cost.step) return none(tiles, clusters, depth);
    return {tiles - left, tiles > unsigned(left) ? clusters : sharers, depth, left, sharers};
  }

  // Where a sharer's steps start, among those of all shared tiles.
  CUTLASS_HOST_DEVICE int boundary(int sharer) const {
    return unsigned(shared_tiles * depth * sharer) / sharers;
  }

  // What a cluster computes in a given round. It is done once `count` is not positive.
  CUTLASS_HOST_DEVICE Piece piece(int cluster, int round) const {
    unsigned const tile = cluster + unsigned(round) * clusters;
    if (tile < whole_tiles) return {tile, 0, depth};
    if (cluster >= sharers) return {0, 0, 0};
    // Of two pieces the later goes first: another cluster waits for it.
    int const begin = boundary(cluster), end = boundary(cluster + 1);
    int const shared = int(unsigned(end - 1) / depth) - int((tile - whole_tiles) / clusters);
    int const origin = shared * depth;
    int const start = begin > origin ? begin - origin : 0;
    return {whole_tiles + shared, start, (end < origin + depth ? end - origin : depth) - start};
  }

  // The cluster with a tile's last step owns it, and adds the sums of its helpers, which are the
  // clusters just before it. This counts them, for an owner whose piece begins at step `start`.
  CUTLASS_HOST_DEVICE int helpers(int owner, int start) const {
    if (start == 0) return 0;
    unsigned const origin = boundary(owner) - start;
    return owner - int(((origin + 1) * sharers - 1) / (shared_tiles * depth));
  }
};

}  // namespace evt
