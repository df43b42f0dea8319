// An FP8 main loop that keeps its sums exact enough for any k.
//
// Hopper's FP8 instructions accumulate with fewer bits than a float has, so after each stage the
// sums move into real floats. CUTLASS's loop holds a second copy of all accumulators for that,
// which limits a tile to 128×128. This one takes 64 rows at a time, and so fits 256×128.
#pragma once

#include <cute/tensor.hpp>

namespace evt::sm90 {

template <class Mainloop>
struct Promoting : Mainloop {
  using Pipeline = typename Mainloop::MainloopPipeline;
  using State = typename Mainloop::PipelineState;

  template <class Accumulators>
  CUTLASS_DEVICE void mma(Pipeline pipeline, State state, Accumulators& total, int depth_in_tiles,
                          int thread, typename Mainloop::TensorStorage& shared,
                          typename Mainloop::Params const&) {
    using cute::_;
    typename Mainloop::TiledMma tiled_mma;
    // The shuffle tells the compiler that this is the same for a whole warp.
    int const warp_group = __shfl_sync(0xffffffff, thread / 128, 0);
    auto const own = tiled_mma.get_slice(warp_group * 128);
    auto const a = own.make_fragment_A(own.partition_A(cute::make_tensor(
        cute::make_smem_ptr(shared.smem_A.data()), typename Mainloop::SmemLayoutA{})));
    auto const b = own.make_fragment_B(own.partition_B(cute::make_tensor(
        cute::make_smem_ptr(shared.smem_B.data()), typename Mainloop::SmemLayoutB{})));
    constexpr int kBands = decltype(cute::size<1>(a))::value;
    constexpr int kSteps = decltype(cute::size<2>(a))::value;

    auto part = cute::make_fragment_like(total(_, 0, 0));
    cute::clear(total);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int tile = 0; tile < depth_in_tiles; ++tile, ++state) {
      pipeline.consumer_wait(state);
      CUTLASS_PRAGMA_UNROLL
      for (int band = 0; band < kBands; ++band) {
        cute::warpgroup_fence_operand(part);
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          tiled_mma.accumulate_ = step ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero;
          tiled_mma.call(a(_, band, step, state.index()), b(_, 0, step, state.index()), part);
        }
        cute::warpgroup_commit_batch();
        // The tensor cores work for the other warp group while this one waits and adds.
        cute::warpgroup_wait<0>();
        cute::warpgroup_fence_operand(part);
        if (band == kBands - 1) pipeline.consumer_release(state);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < cute::size(part); ++i) total(i, band, 0) += part(i);
      }
    }
  }

  CUTLASS_DEVICE void mma_tail(Pipeline, State, int) {}
};

}  // namespace evt::sm90
