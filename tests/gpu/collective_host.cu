// A header of types under CUTLASS's own builders, behind the C functions that Python launches by.
// It is for a function called `hosted`, of batched f16 operands that are contiguous along k.
#include "hosted.hpp"

// clang-format off: CUTLASS's headers rely on those before them.
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

namespace generated = hosted_kernel;
namespace epilogue = cutlass::epilogue;
namespace gemm = cutlass::gemm;
using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;

using TileShape = cute::Shape<cute::_128, cute::_64, cute::_64>;
using ClusterShape = cute::Shape<cute::_1, cute::_1, cute::_1>;
using EpilogueTile = cute::Shape<cute::_128, cute::_32>;
using Schedule = epilogue::TmaWarpSpecializedCooperative;
using Descriptor = epilogue::collective::detail::EpilogueDescriptor<
    TileShape, EpilogueTile, generated::ElementC, generated::ElementD, Schedule>;
using Fused = generated::Epilogue<
    evt::sm90::Tiling<TileShape, EpilogueTile, Descriptor::StagesC, Descriptor::StagesD>>;
using Epilogue = epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, TileShape, ClusterShape, EpilogueTile, float, float, generated::ElementC,
    generated::StrideC, 8, generated::ElementD, generated::StrideD, 8, Schedule,
    Fused::Callbacks>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, cutlass::half_t, cutlass::layout::RowMajor, 8, cutlass::half_t,
    cutlass::layout::ColumnMajor, 8, float, TileShape, ClusterShape, gemm::collective::StageCount<2>,
    gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Gemm = gemm::device::GemmUniversalAdapter<
    gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>>;

EVT_EXPORT size_t hosted_workspace_size(generated::Arguments const* args) {
  evt::Arena arena(nullptr);
  Fused::carve(*args, arena);
  return arena.used();
}

EVT_EXPORT int hosted_launch(generated::Arguments const* given, void* workspace, size_t, cudaStream_t stream) {
  auto const& args = *given;
  EVT_TRY(generated::check(args));
  evt::Arena arena(workspace);
  auto const scratch = Fused::carve(args, arena);

  Gemm::Arguments all{};
  all.mode = gemm::GemmUniversalMode::kGemm;
  all.problem_shape = {int(args.m), int(args.n), int(args.k), int(args.l)};
  all.mainloop.ptr_A = static_cast<cutlass::half_t const*>(args.a);
  all.mainloop.dA = {args.a_stride_m, {}, args.a_stride_l};
  all.mainloop.ptr_B = static_cast<cutlass::half_t const*>(args.b);
  all.mainloop.dB = {args.b_stride_n, {}, args.b_stride_l};
  all.epilogue = Fused::arguments<Epilogue::Arguments>(args, scratch);
  EVT_REQUIRE(Gemm::can_implement(all) == cutlass::Status::kSuccess, "CUTLASS refuses the arguments");
  EVT_REQUIRE(Gemm{}.run(all, nullptr, stream) == cutlass::Status::kSuccess, "CUTLASS failed");
  return Fused::finish(args, scratch, stream);
}

EVT_EXPORT char const* hosted_error() { return evt::last_error; }
