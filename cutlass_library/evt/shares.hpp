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
    int const left = int(tiles % clusters);
    if (left == 0 || depth > kMaxDepth) return none(tiles, clusters, depth);

    // Times are in steps, as measured on an H100. A tile's owner adds its parts one after another.
    constexpr int kPerPart = 4;
    // Where tiles are not all cut at the same steps, a cluster both gives sums and adds some, and
    // no longer reads from L2 what the others do.
    constexpr int kUneven = 12;
    int best = depth, sharers = 0;
    for (int parts = 2; (parts - 1) * left < clusters && kPerPart * parts < best; ++parts) {
      int const count = parts * left < clusters ? parts * left : clusters;
      int const time = left * depth / count + kPerPart * parts + (count % left ? kUneven : 0);
      if (time < best) best = time, sharers = count;
    }
    if (sharers == 0) return none(tiles, clusters, depth);
    return {tiles - left, tiles > unsigned(left) ? clusters : sharers, depth, left, sharers};
  }

  // Where a sharer's steps start, among those of all shared tiles.
  CUTLASS_HOST_DEVICE int boundary(int sharer) const {
    return shared_tiles * depth * sharer / sharers;
  }

  // What a cluster computes in a given round. It is done once `count` is not positive.
  CUTLASS_HOST_DEVICE Piece piece(int cluster, int round) const {
    unsigned const tile = cluster + unsigned(round) * clusters;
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
