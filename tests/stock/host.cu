// A stock tree under CUTLASS's own builders, behind the C functions that Python launches by.
// `problem.hpp` includes the header of a function called `hosted`, and describes a and b.
#include "problem.hpp"

// clang-format off: CUTLASS's headers rely on those before them.
#if FAMILY == 90
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#else
#include <cutlass/gemm/kernel/default_gemm_universal_with_visitor.h>
#endif
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

namespace generated = hosted_kernel;
namespace gemm = cutlass::gemm;
using cutlass::arch::OpClassTensorOp;
using generated::ElementAccumulator;

#if FAMILY == 90

using cutlass::arch::Sm90;
using TileShape = cute::Shape<cute::_128, cute::_128, cute::Int<128 / sizeof(ElementA)>>;
using ClusterShape = cute::Shape<cute::_2, cute::_1, cute::_1>;
using Schedule = cutlass::epilogue::TmaWarpSpecializedCooperative;
using Fused = generated::Epilogue<TileShape, Schedule>;
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, TileShape, ClusterShape, cutlass::epilogue::collective::EpilogueTileAuto,
    ElementAccumulator, float, generated::ElementC, generated::StrideC, generated::kAlignmentC,
    generated::ElementD, generated::StrideD, generated::kAlignmentD, Schedule,
    Fused::Callbacks>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, ElementA, LayoutA, kAlignmentA, ElementB, LayoutB, kAlignmentB,
    ElementAccumulator, TileShape, ClusterShape,
    gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Gemm = gemm::device::GemmUniversalAdapter<
    gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>>;

template <class Stride>
Stride stride_of(Operand const& operand) {
  Stride stride{};
  cute::get<cute::is_static_v<decltype(cute::get<0>(Stride{}))> ? 1 : 0>(stride) = operand.stride;
  cute::get<2>(stride) = operand.batch_stride;
  return stride;
}

static Gemm::Arguments gemm_arguments(generated::Arguments const& args) {
  Gemm::Arguments all{};
  all.mode = gemm::GemmUniversalMode::kGemm;
  all.problem_shape = {int(args.m), int(args.n), int(args.k), batch(args)};
  all.mainloop.ptr_A = static_cast<ElementA const*>(args.a);
  all.mainloop.dA = stride_of<Mainloop::StrideA>(operand_a(args));
  all.mainloop.ptr_B = static_cast<ElementB const*>(args.b);
  all.mainloop.dB = stride_of<Mainloop::StrideB>(operand_b(args));
  all.epilogue = Fused::arguments<Epilogue::Arguments>(args);
  return all;
}

#else

using ThreadblockShape = gemm::GemmShape<128, 128, 64 / sizeof(ElementA)>;
using WarpShape = gemm::GemmShape<64, 64, 64 / sizeof(ElementA)>;
using Fused = generated::Epilogue<ThreadblockShape, WarpShape, kEpilogueStages>;
using Gemm = gemm::device::GemmUniversalAdapter<gemm::kernel::DefaultGemmWithVisitor<
    ElementA, LayoutA, cutlass::ComplexTransform::kNone, kAlignmentA, ElementB, LayoutB,
    cutlass::ComplexTransform::kNone, kAlignmentB, generated::ElementC, cutlass::layout::RowMajor,
    generated::kAlignmentC, ElementAccumulator, float, OpClassTensorOp, Architecture,
    ThreadblockShape, WarpShape, gemm::GemmShape<16, 8, 32 / sizeof(ElementA)>, Fused::Callbacks,
    gemm::threadblock::GemmIdentityThreadblockSwizzle<>, /*Stages=*/3, Operator,
    kEpilogueStages>::GemmKernel>;

static Gemm::Arguments gemm_arguments(generated::Arguments const& args) {
  Operand const a = operand_a(args), b = operand_b(args);
  return Gemm::Arguments(gemm::GemmUniversalMode::kBatched, {int(args.m), int(args.n), int(args.k)},
                         batch(args), Fused::tree_arguments(args), a.data, b.data, nullptr, nullptr,
                         a.batch_stride, b.batch_stride, 0, 0, a.stride, b.stride, int64_t{0},
                         int64_t{0});
}

#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

static char const* error = "";

EXPORT char const* hosted_error() { return error; }

EXPORT size_t hosted_workspace_size(generated::Arguments const* args) {
  return Gemm::get_workspace_size(gemm_arguments(*args));
}

EXPORT int hosted_launch(generated::Arguments const* args, void* workspace, size_t,
                         cudaStream_t stream) {
  if ((error = generated::check(*args))) return 1;
  auto const all = gemm_arguments(*args);
  cutlass::Status status = Gemm::can_implement(all);
#if FAMILY == 80
  if (status == cutlass::Status::kSuccess) status = generated::initialize(*args, stream);
#endif
  if (status == cutlass::Status::kSuccess) status = Gemm{}(all, workspace, stream);
  error = cutlass::cutlassGetStatusString(status);
  return status == cutlass::Status::kSuccess ? 0 : 3;
}
