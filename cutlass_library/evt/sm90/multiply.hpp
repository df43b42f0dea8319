// The consumers' side of an SM90 main loop: a warp group multiplies the stages as they arrive.
//
// A multiplier's `run` takes `steps` stages from the pipeline. `operands.left(stage, band, i)` and
// `operands.right(stage, i)` describe them for the i-th instruction along k. It calls `issued()` as
// soon as it has no more work for the tensor cores, and returns with the sums complete.
#pragma once

#include "instruction.hpp"

namespace evt::sm90 {

template <class Instruction>
struct Multiply {
  using Sum = typename Instruction::Sum;
  static constexpr int kScratchBands = 0;

  template <int kBands, int kCount, class Operands, class Pipeline, class Issued>
  CUTLASS_DEVICE static void run(Sum (&sums)[kBands][kCount], Operands const& operands,
                                 Pipeline& pipeline, typename Pipeline::Position& at, int steps,
                                 Issued const& issued) {
    auto const start_stage = [&](bool is_first) {
      pipeline.await(at);
      pin(sums);
      open_batch();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Operands::kInstructions; ++i) {
        CUTLASS_PRAGMA_UNROLL
        for (int band = 0; band < kBands; ++band) {
          Instruction::issue(sums[band], operands.left(at.stage, band, i),
                             operands.right(at.stage, i), i > 0 || !is_first);
        }
      }
      commit_batch();
    };

    // One stage's instructions are always in flight.
    start_stage(true);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 1; step < steps; ++step) {
      auto const previous = at;
      at.advance();
      start_stage(false);
      await_batches<1>();
      pipeline.release(previous);
    }
    issued();
    await_batches<0>();
    pin(sums);
    pipeline.release(at);
    at.advance();
  }
};

// Hopper's FP8 instructions accumulate with fewer bits than a float has, so after each stage the
// sums move into real floats. CUTLASS's loop holds a second copy of all accumulators for that,
// which limits a tile to 128×128. This one takes one band at a time, and so fits 256×128.
template <class Instruction>
struct MultiplyAndPromote {
  using Sum = float;
  static constexpr int kScratchBands = 1;

  template <int kBands, int kCount, class Operands, class Pipeline, class Issued>
  CUTLASS_DEVICE static void run(Sum (&sums)[kBands][kCount], Operands const& operands,
                                 Pipeline& pipeline, typename Pipeline::Position& at, int steps,
                                 Issued const& issued) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBands * kCount; ++i) sums[i / kCount][i % kCount] = 0;
    float scratch[kCount];
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step, at.advance()) {
      pipeline.await(at);
      CUTLASS_PRAGMA_UNROLL
      for (int band = 0; band < kBands; ++band) {
        pin(scratch);
        open_batch();
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < Operands::kInstructions; ++i) {
          Instruction::issue(scratch, operands.left(at.stage, band, i), operands.right(at.stage, i),
                             i > 0);
        }
        commit_batch();
        // The tensor cores work for the other warp group while this one waits and adds.
        await_batches<0>();
        pin(scratch);
        if (band == kBands - 1) pipeline.release(at);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kCount; ++i) sums[band][i] += scratch[i];
      }
    }
    issued();
  }
};

}  // namespace evt::sm90
