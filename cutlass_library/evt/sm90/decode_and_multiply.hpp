// The multiplier for weights that are narrower than a. Only wgmma's left operand can come from
// registers, so the operands are swapped. Each 64 steps are decoded while the last 64 multiply.
//
// CUTLASS's main loop for this needs CuTe. Here a decoder picks its own rows of a stage, so far
// columns can pair up although the operands are swapped.
#pragma once

#include "decode.hpp"
#include "instruction.hpp"

namespace evt::sm90 {

template <class Instruction, class Decoder>
struct DecodeAndMultiply {
  using Sum = float;
  static constexpr int kScratchBands = 0;
  static constexpr bool kDecodes = true;

  template <int kBands, int kCount, class Operands, class Pipeline, class Issued>
  CUTLASS_DEVICE static void run(Sum (&sums)[kBands][kCount], Operands const& operands,
                                 Pipeline& pipeline, typename Pipeline::Position& at,
                                 int first_step, int steps, Issued const& issued) {
    constexpr int kChunks = Operands::kInstructions / 4;
    static_assert(kChunks % 2 == 0, "the chunks of a stage take turns on two sets of registers");
    uint32_t left[2][kBands][4][4];
    auto previous = at;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step, previous = at, at.advance()) {
      __syncwarp();  // For the release below. Beside it, ptxas would serialise the instructions.
      pipeline.await(at);
      CUTLASS_PRAGMA_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        auto& own = left[chunk % 2];
        CUTLASS_PRAGMA_UNROLL
        for (int band = 0; band < kBands; ++band) {
          decode<Decoder, typename Operands::Left>(
              own[band], operands.left_stage(at.stage), operands.left_scales(at.stage),
              operands.first_of(band), threadIdx.x % 128, 64 * chunk,
              64 * ((first_step + step) * kChunks + chunk));
        }
        pin(own);
        open_batch();
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) {
          CUTLASS_PRAGMA_UNROLL
          for (int band = 0; band < kBands; ++band) {
            Instruction::issue(sums[band], own[band][i], operands.right(at.stage, 4 * chunk + i),
                               step > 0 || chunk > 0 || i > 0);
          }
        }
        commit_batch();
        // The chunk before is then done with its registers, and the last of a stage with that.
        await_batches<1>();
        if (chunk == 0 && step > 0) pipeline.release(previous);
      }
    }
    issued();
    await_batches<0>();
    pin(sums);
    __syncwarp();
    pipeline.release(previous);
  }
};

}  // namespace evt::sm90
