// A ring of buffers in shared memory, the stages, which a producer fills and consumers empty.
#pragma once

#include "ptx.hpp"

namespace evt::sm90 {

// Each side keeps its own place in the ring.
template <int kStages>
struct Position {
  unsigned stage = 0, phase = 0;

  CUTLASS_DEVICE static Position after(unsigned count) {
    return {count % kStages, count / kStages % 2};
  }

  CUTLASS_DEVICE void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
  CUTLASS_DEVICE void advance(unsigned count) { *this = after(phase * kStages + stage + count); }
};

// compute-sanitizer's racecheck orders two threads only if both take part in one barrier, so it
// reports a stage that one lane frees for its warp. Having all lanes arrive is up to 30% slower.
#ifdef EVT_RACECHECK
constexpr bool kIsRacechecked = true;
#else
constexpr bool kIsRacechecked = false;
#endif

// Blocks of a cluster fill each other's stages, so each waits for the consumers of all of them.
// `kFences` is for stages that threads write and wgmma reads, and `kAllArrive` for racecheck.
template <int kStages, int kClusterBlocks = 1, bool kFences = false, bool kAllArrive = false>
struct Pipeline {
  using Position = sm90::Position<kStages>;

  Barrier full[kStages], empty[kStages];

  // By all lanes of one warp. `releases` is how many of a block's warps or threads free a stage.
  CUTLASS_DEVICE void initialise(int producer_threads, int releases) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int stage = threadIdx.x % 32; stage < kStages; stage += 32) {
      full[stage].initialise(producer_threads);
      empty[stage].initialise(releases * (kClusterBlocks + 32 * kAllArrive));
    }
  }

  // Waits until the stage is free. The producer then fills it, and arrives at the barrier.
  CUTLASS_DEVICE Barrier& acquire(Position at) {
    empty[at.stage].wait(at.phase ^ 1);
    return full[at.stage];
  }

  CUTLASS_DEVICE void await(Position at) {
    full[at.stage].wait(at.phase);
    if constexpr (kFences) fence_for_tma();
  }

  // By each thread that has read the stage itself.
  CUTLASS_DEVICE void release_thread(Position at) {
    static_assert(kClusterBlocks == 1);
    empty[at.stage].arrive();
  }

  // By all lanes of a warp whose instructions are done with the stage. One lane speaks for all, so
  // if they have read it themselves, a `__syncwarp` comes between.
  CUTLASS_DEVICE void release(Position at) {
    if constexpr (kAllArrive) empty[at.stage].arrive();
    unsigned const lane = threadIdx.x % 32;
    if (lane >= kClusterBlocks) return;
    if constexpr (kClusterBlocks == 1) {
      empty[at.stage].arrive();
    } else {
      empty[at.stage].arrive_in(lane);
    }
  }

  // A block must not end while another may still arrive at its barriers.
  CUTLASS_DEVICE void drain(Position at) {
    if constexpr (kClusterBlocks > 1) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < kStages; ++i, at.advance()) acquire(at);
    }
  }
};

}  // namespace evt::sm90
