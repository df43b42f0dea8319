// Walks stream-K schedules as the kernel's clusters would. Prints each one's tiles, clusters, depth,
// costs and sharers, and stops at the first that is wrong.

#include <cstdio>
#include <map>
#include <vector>

#include "evt/sm90/stream_k_split.hpp"

char const* fault_of(evt::Shares const& shares, unsigned tiles) {
  std::map<int, evt::Piece> handed_over;  // By cluster.
  std::vector<int> owners(tiles);
  for (int cluster = 0; cluster < shares.clusters; ++cluster) {
    if (shares.piece(cluster, 0).count <= 0) return "a cluster has no work";
    bool has_waited = false;
    evt::Piece piece;
    for (int turn = 0; (piece = shares.piece(cluster, turn)).count > 0; ++turn) {
      if (piece.tile >= tiles || piece.start < 0) return "a piece is outside the product";
      if (piece.start + piece.count != shares.depth) {
        if (has_waited) return "a cluster waits before it hands over";
        if (!handed_over.emplace(cluster, piece).second) return "a place is used twice";
        continue;
      }
      ++owners[piece.tile];
      int start = piece.start;
      for (int before = 1; before <= shares.helpers(cluster, piece.start); ++before) {
        int const helper = cluster - before;
        has_waited = true;
        evt::Piece const given = handed_over.at(helper);
        start = given.tile == piece.tile && given.start + given.count == start ? given.start : -1;
        handed_over.erase(helper);
      }
      if (start != 0) return "a tile's pieces do not add up to its depth";
    }
  }
  for (int count : owners) {
    if (count != 1) return "a tile has no owner, or two";
  }
  return handed_over.empty() ? nullptr : "a mark stays in the workspace";
}

int main() {
  for (int clusters : {1, 7, 33, 66, 132, 144}) {
    for (int depth : {1, 11, 12, 17, 64, 97, 224, 65536, 65537, 1 << 26}) {
      for (unsigned tiles = 1; tiles < 300; ++tiles) {
        evt::TileCost const costs[] = {{1024, 128 * 256}, {368, 8 * 64}, {655, 64 * 64}};
        evt::TileCost const cost = costs[tiles % 3];
        auto const shares = evt::Shares::of(tiles, clusters, depth, cost);
        auto const fault = shares.clusters > clusters ? "too many clusters" : fault_of(shares, tiles);
        if (fault) {
          std::printf("%s: %u tiles, %d clusters, depth %d", fault, tiles, clusters, depth);
          return 1;
        }
        std::printf("%u %d %d %d %d %d\n", tiles, clusters, depth, cost.step, cost.sums, shares.sharers);
      }
    }
  }
}
