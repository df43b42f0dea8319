// The consumers' side of an SM90 main loop: a warp group multiplies the stages as they arrive.
//
// A multiplier's `run` takes `steps` stages from the pipeline, and finds what is in them through the
// `Operands` of operands.hpp. It calls `issued()` as soon as it has no more work for the tensor
// cores, and returns with the sums complete.
#pragma once

#include "instruction.hpp"

namespace evt::sm90 {

template <class Instruction>
struct Multiply {
  using Sum = typename Instruction::Sum;
  static constexpr int kScratchBands = 0;
  static constexpr bool kDecodes = false;

  template <int kBands, int kCount, class Operands, class Pipeline, class Issued>
  CUTLASS_DEVICE static void run(Sum (&sums)[kBands][kCount], Operands const& operands,
                                 Pipeline& pipeline, typename Pipeline::Position& at,
                                 int /*first_step*/, int steps, Issued const& issued) {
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

// What a thread's sums of one band are multiplied by, for one block along k. Whatever is few enough
// is read ahead, while the instructions run.
template <int kWidth, class Left, class Right>
class Factors {
  static constexpr int kAhead = Right::kUnit < 32 ? 0 : (kWidth - 1) / Right::kUnit + 1;

 public:
  CUTLASS_DEVICE Factors(Left const& left, Right const& right, int block, unsigned first)
      : right_(right), block_(block) {
    unsigned const eights = first + threadIdx.x % 128 / 32 * 16;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < 2; ++r) {
      left_[r] = left.factor(block, eights + (Left::kUnit < 16 ? 8 * r : 0), threadIdx.x % 32 / 4);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kAhead; ++i) ahead_[i] = right.factor(block, i * Right::kUnit, 0);
  }

  CUTLASS_DEVICE float operator[](int i) const {
    int const eights = i / 4 * 8;
    if constexpr (kAhead > 0) {
      return left_[i / 2 % 2] * ahead_[eights / Right::kUnit];
    } else {
      return left_[i / 2 % 2] * right_.factor(block_, eights, threadIdx.x % 4 * 2 + i % 2);
    }
  }

 private:
  Right const& right_;
  int block_;
  float left_[2], ahead_[kAhead + 1];
};

// Hopper's FP8 instructions accumulate with fewer bits than a float has, so after each stage the
// sums move into real floats. CUTLASS's loop holds a second copy of all accumulators for that,
// which limits a tile to 128×128. This one takes one band at a time, and so fits 256×128. If the
// instruction is narrower than a band it takes that in slices, and so fits 128×256 too.
// With scales, the sums move after each block of 128 steps, and are scaled on their way.
template <class Instruction>
struct MultiplyAndPromote {
  using Sum = float;
  static constexpr int kScratchBands = 1;
  static constexpr bool kDecodes = false;

  template <int kBands, int kCount, class Operands, class Pipeline, class Issued>
  CUTLASS_DEVICE static void run(Sum (&sums)[kBands][kCount], Operands const& operands,
                                 Pipeline& pipeline, typename Pipeline::Position& at,
                                 int /*first_step*/, int steps, Issued const& issued) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBands * kCount; ++i) sums[i / kCount][i % kCount] = 0;
    constexpr int kEach = Operands::kHasScales && Operands::kInstructions > 4
                              ? 4
                              : Operands::kInstructions;
    constexpr int kSums = Instruction::kSums, kSlices = kCount / kSums;
    constexpr int kBatches = Operands::kInstructions / kEach * kBands * kSlices;
    using Scaling =
        Factors<2 * kCount, typename Operands::Left::Scales, typename Operands::Right::Scales>;
    float scratch[kSums];
    // Whatever a warp group does between two batches delays the next, the loop's own work too.
    // Without scales there is less of that, and an unrolled loop spills.
#pragma unroll Operands::kHasScales ? 4 : 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      pipeline.await(at);
      CUTLASS_PRAGMA_UNROLL
      for (int batch = 0; batch < kBatches; ++batch) {
        int const block = batch / kSlices / kBands, band = batch / kSlices % kBands;
        int const first = batch % kSlices * kSums;
        pin(scratch);
        open_batch();
        CUTLASS_PRAGMA_UNROLL
        for (int i = block * kEach; i < (block + 1) * kEach; ++i) {
          Instruction::issue(scratch, operands.left(at.stage, band, i),
                             operands.right(at.stage, i, 2 * first), i % kEach > 0);
        }
        commit_batch();
        Scaling const factors(operands.left_scales(at.stage), operands.right_scales(at.stage), block,
                              operands.first_of(band));
        // The tensor cores work for the other warp group while this one waits and adds.
        await_batches<0>();
        pin(scratch);
        CUTLASS_PRAGMA_UNROLL
        for (int i = first; i < first + kSums; ++i) {
          sums[band][i] = fmaf(factors[i], scratch[i - first], sums[band][i]);
        }
      }
      __syncwarp();
      pipeline.release(at);
    }
    issued();
  }
};

}  // namespace evt::sm90
