// Stream-K: how clusters share the tiles that are left over after the last full wave.
//
// The steps along k of those tiles are laid end to end, and cut into one even share for each
// sharer. A share is no longer than a tile is deep, so it lies in one tile or in two.
#pragma once

#include <cutlass/cutlass.h>

namespace evt {

// Some of the steps of one tile.
struct Piece {
  unsigned tile;
  int start, count;
};

struct Shares {
  unsigned whole_tiles;
  int clusters;  // How many to launch.
  int depth;     // The steps of a tile.
  int shared_tiles = 0, sharers = 0;

  static Shares none(unsigned tiles, int clusters, int depth) {
    return {tiles, tiles < unsigned(clusters) ? int(tiles) : clusters, depth};
  }

  static Shares of(unsigned tiles, int clusters, int depth) {
    constexpr int kMaxDepth = 1 << 16;  // Keeps `boundary` within an int.
    constexpr int kLeastSaved = 8;      // Steps. Handing sums over takes about as long.
    int const left = int(tiles % clusters);
    if (left == 0 || depth > kMaxDepth) return none(tiles, clusters, depth);

    // A tile's owner adds the parts one after another, each in the time of about three steps.
    int parts = 1;
    while (3 * (parts + 1) * (parts + 1) <= depth) ++parts;
    int sharers = left * parts;
    if (sharers > clusters) {
      // Cut at the same steps in every tile, clusters go on reading the same operands from L2.
      int const aligned = clusters / left * left;
      sharers = 20 * aligned >= 17 * clusters ? aligned : clusters;
    }
    if (depth - left * depth / sharers < kLeastSaved) return none(tiles, clusters, depth);
    return {tiles - left, tiles > unsigned(left) ? clusters : sharers, depth, left, sharers};
  }

  // Where a sharer's steps start, among those of all shared tiles.
  CUTLASS_HOST_DEVICE int boundary(int sharer) const {
    return shared_tiles * depth * sharer / sharers;
  }

  // What a cluster computes in its given turn. It is done once `count` is not positive.
  CUTLASS_HOST_DEVICE Piece piece(int cluster, int turn) const {
    unsigned const tile = cluster + unsigned(turn) * clusters;
    if (tile < whole_tiles) return {tile, 0, depth};
    if (cluster >= sharers) return {0, 0, 0};
    // Of two pieces the later goes first: another cluster waits for it.
    int const begin = boundary(cluster), end = boundary(cluster + 1);
    int const shared = (end - 1) / depth - int((tile - whole_tiles) / clusters);
    int const origin = shared * depth;
    int const start = begin > origin ? begin - origin : 0;
    return {whole_tiles + shared, start, (end < origin + depth ? end - origin : depth) - start};
  }

  // The cluster with a tile's last step owns it, and adds the sums of those just before it.
  // Calls `add(cluster)` for each of them, for an owner whose piece begins at step `start`.
  template <class Add>
  CUTLASS_HOST_DEVICE void for_helpers(int owner, int start, Add const& add) const {
    if (start == 0) return;
    int const origin = boundary(owner) - start;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int cluster = owner; boundary(cluster) > origin;) add(--cluster);
  }
};

}  // namespace evt
