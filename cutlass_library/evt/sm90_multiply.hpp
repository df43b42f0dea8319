// The consumers' side of an SM90 main loop: a warp group multiplies the stages as they arrive.
//
// `a` and `b` are its descriptors, over (instruction, band, step, stage).
#pragma once

#include <cute/tensor.hpp>

namespace evt::sm90 {

// One stage's instructions are always in flight, and the last still are on return.
template <class Instruction, class Pipeline, class State, class A, class B, class Sums>
CUTLASS_DEVICE void multiply(Pipeline& pipeline, State state, int stages, A const& a, B const& b,
                             Sums& sums) {
  using cute::_;
  auto const start_stage = [&](bool is_first) {
    pipeline.consumer_wait(state);
    cute::warpgroup_fence_operand(sums);
    cute::warpgroup_arrive();
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < cute::size<2>(a); ++step) {
      CUTLASS_PRAGMA_UNROLL
      for (int band = 0; band < cute::size<1>(a); ++band) {
        Instruction::issue(a(_, band, step, state.index()), b(_, 0, step, state.index()),
                           sums(_, band, 0), step > 0 || !is_first);
      }
    }
    cute::warpgroup_commit_batch();
  };

  start_stage(true);
  CUTLASS_PRAGMA_NO_UNROLL
  for (int stage = 1; stage < stages; ++stage) {
    State const previous = state;
    ++state;
    start_stage(false);
    cute::warpgroup_wait<1>();
    pipeline.consumer_release(previous);
  }
  cute::warpgroup_fence_operand(sums);
}

// Hopper's FP8 instructions accumulate with fewer bits than a float has, so after each stage the
// sums move into real floats. CUTLASS's loop holds a second copy of all accumulators for that,
// which limits a tile to 128×128. This one takes 64 rows at a time, and so fits 256×128.
template <class Instruction, class Pipeline, class State, class A, class B, class Sums>
CUTLASS_DEVICE void multiply_and_promote(Pipeline& pipeline, State state, int stages, A const& a,
                                         B const& b, Sums& sums) {
  using cute::_;
  constexpr int kBands = decltype(cute::size<1>(a))::value;
  auto part = cute::make_fragment_like(sums(_, 0, 0));
  cute::clear(sums);
  CUTLASS_PRAGMA_NO_UNROLL
  for (int stage = 0; stage < stages; ++stage, ++state) {
    pipeline.consumer_wait(state);
    CUTLASS_PRAGMA_UNROLL
    for (int band = 0; band < kBands; ++band) {
      cute::warpgroup_fence_operand(part);
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int step = 0; step < cute::size<2>(a); ++step) {
        Instruction::issue(a(_, band, step, state.index()), b(_, 0, step, state.index()), part,
                           step > 0);
      }
      cute::warpgroup_commit_batch();
      // The tensor cores work for the other warp group while this one waits and adds.
      cute::warpgroup_wait<0>();
      cute::warpgroup_fence_operand(part);
      if (band == kBands - 1) pipeline.consumer_release(state);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < cute::size(part); ++i) sums(i, band, 0) += part(i);
    }
  }
}

}  // namespace evt::sm90
