// How the sums of a tile that is split along k reach its owner, which runs the epilogue.
//
// Each warp hands its sums to the same warp of the owner, which adds them in a fixed order. No
// cluster waits before it has handed over its own, and none is launched that the card could not
// hold beside the others. If other work has some multiprocessors, the owner's helpers must still
// get to run. They have lower numbers, and blocks start in the order of their numbers. CUDA's guide
// does not promise that, but CUB's scan depends on it too (cub/agent/agent_scan.cuh).
#pragma once

#include "../core/elements.hpp"
#include "stream_k_split.hpp"

namespace evt::sm90 {

// One warp's place in the workspace.
template <class Sum, int kSums>
struct alignas(128) Handover {
  static constexpr int kRuns = kSums / 4;
  // The workspace is not cleared, which would take a kernel of its own. The reader takes this mark
  // away again, so other contents of the memory can pass for it only by a chance of 2^-64.
  static constexpr uint64_t kReady = 0x9d3f6b1ca4e87257;

  uint4 runs[kRuns][32];
  uint64_t mark;

  // `sum(i)` is a reference to a thread's i-th sum.
  template <class Sums>
  CUTLASS_DEVICE void give(Sums const& sum) {
    int const lane = threadIdx.x % 32;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      auto const run = Run<Sum, 4>::of([&](int j) { return sum(4 * i + j); });
      __stcg(&runs[i][lane], evt::detail::bit_cast<uint4>(run));
    }
    __syncwarp();
    if (lane == 0)
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(&mark), "l"(kReady) : "memory");
  }

  // Adds the sums in `count` places, which lie `stride` apart.
  template <class Sums>
  CUTLASS_DEVICE static void collect(Handover* places, int count, int stride, Sums const& sum) {
    int const lane = threadIdx.x % 32;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int helper = lane; helper < count; helper += 32) places[helper * stride].take_mark();
    __syncwarp();

    // Enough loads in flight to hide their latency, and too few to spill registers.
    constexpr int kInFlight = kSums <= 32 ? 16 : kSums <= 64 ? 32 : kSums <= 96 ? 24 : 16;
    constexpr int kAtOnce = kRuns < kInFlight ? kInFlight / kRuns : 1;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < count; first += kAtOnce) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kAtOnce * kRuns; ++i) {
        int const helper = first + i / kRuns;
        uint4 bits{};
        if (kAtOnce == 1 || helper < count)
          bits = __ldcg(&places[helper * stride].runs[i % kRuns][lane]);
        auto const run = evt::detail::bit_cast<Run<Sum, 4>>(bits);
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < 4; ++j) sum(i % kRuns * 4 + j) += run[j];
        if (i % kInFlight == kInFlight - 1) __syncwarp();
      }
    }
  }

 private:
  CUTLASS_DEVICE void take_mark() {
    uint64_t seen;
    do {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(&mark) : "memory");
    } while (seen != kReady);
    asm volatile("st.relaxed.gpu.global.u64 [%0], 0;" ::"l"(&mark) : "memory");
  }
};

template <class Tile, class Cluster, class Sum>
struct StreamK {
  static constexpr int kMaxBlocks = 144;  // No Hopper chip has more multiprocessors.
  static constexpr int kWarps = 4 * Tile::kWarpGroups, kCount = Tile::kWidth / 2;
  using Place = Handover<Sum, Tile::kBands * kCount>;
  // The same for every shape, so that it can be asked for without a card.
  static constexpr size_t kWorkspaceBytes = sizeof(Place) * kWarps * kMaxBlocks;

  Place* places;

  // Returns whether this block owns the tile, whose sums are then complete.
  CUTLASS_DEVICE bool settle(Shares const& shares, int first_step, int steps,
                             Sum (&sums)[Tile::kBands][kCount]) const {
    auto const sum = [&](int i) -> Sum& { return sums[i / kCount][i % kCount]; };
    Place* const own = places + blockIdx.x * kWarps + threadIdx.x / 32 % kWarps;
    if (first_step + steps < shares.depth) {
      own->give(sum);
      return false;
    }
    constexpr int kBefore = -Cluster::kBlocks * kWarps;
    Place::collect(own + kBefore, shares.helpers(Cluster::own(), first_step), kBefore, sum);
    return true;
  }
};

}  // namespace evt::sm90
