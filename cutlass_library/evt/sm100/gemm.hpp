// CUTLASS's SM100 kernels around a visitor tree, as its builders and its device adapter make them.
#pragma once

#include <cutlass/cuda_host_adapter.hpp>

#include "small_tensor_map.hpp"

// CuTe makes each of its descriptors through this call. CUTLASS mends them itself from 4.3.4 on.
template <>
__forceinline__ CUresult cutlass::call_cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType type, int rank, void* data, uint64_t* extents,
    uint64_t* strides, uint32_t* box, uint32_t* steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  // With an unsigned rank, this is CUTLASS's own template.
  CUresult const result = call_cuTensorMapEncodeTiled(map, type, unsigned(rank), data, extents, strides,
                                                      box, steps, interleave, swizzle, promotion, fill);
  evt::mend_small_tensor_map(*map, type, rank, extents, strides);
  return result;
}

#pragma nv_diagnostic push
#pragma nv_diag_suppress 20012  // CUTLASS 4.7 marks a defaulted constructor as __device__.
// clang-format off: CUTLASS's headers rely on those before them.
#include "tiling.hpp"
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on
#pragma nv_diagnostic pop

#include "../core/launch.hpp"

namespace evt::sm100 {

template <class Element, class Stride>
void set_operand(Element const*& data, Stride& stride, Operand const& operand) {
  data = static_cast<Element const*>(operand.data);
  cute::get<std::is_same_v<Stride, sm90::KMajor> ? 0 : 1>(stride) = operand.stride;
  cute::get<2>(stride) = operand.batch_stride;
}

template <class Tiling, class Tree, class ClusterShape, class ElementA, class StrideA,
          class ElementB, class StrideB>
struct Gemm {
  template <class Element>
  static constexpr int kAlignment = 16 / sizeof(std::conditional_t<std::is_void_v<Element>, char, Element>);
  template <class Stride, class IfKMajor, class Otherwise>
  using Tag = std::conditional_t<std::is_same_v<Stride, sm90::KMajor>, IfKMajor, Otherwise>;
  using Row = cutlass::layout::RowMajor;
  using Column = cutlass::layout::ColumnMajor;
  using C = typename Tiling::ElementC;
  using D = typename Tiling::ElementD;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, typename Tiling::MmaTile, ClusterShape,
      typename Tiling::EpilogueTile, typename Tiling::Accumulator, float, C,
      Tag<typename Tiling::StrideC, Row, Column>, kAlignment<C>, D, Row, kAlignment<D>,
      typename Tiling::Schedule, Tree>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, ElementA, Tag<StrideA, Row, Column>,
      kAlignment<ElementA>, ElementB, Tag<StrideB, Column, Row>, kAlignment<ElementB>,
      typename Tiling::Accumulator, typename Tiling::MmaTile, ClusterShape,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      std::conditional_t<Tiling::kIsPaired, cutlass::gemm::KernelTmaWarpSpecialized2SmSm100,
                         cutlass::gemm::KernelTmaWarpSpecialized1SmSm100>>::CollectiveOp;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
  using Arguments = typename Kernel::EpilogueArguments;

  static_assert(std::is_same_v<typename Epilogue::CopyOpT2R, typename Tiling::Descriptor::AccLoadOp> &&
                    Epilogue::DispatchPolicy::StagesC == Tiling::kLoadStages &&
                    Epilogue::DispatchPolicy::StagesD == Tiling::kStoreStages,
                "the nodes and the collective must agree");

  static size_t workspace_size(Problem const& problem) {
    Arena arena(nullptr);
    carve(arena, problem);
    return arena.used();
  }

  static Status launch(Problem problem, Arguments epilogue, void* workspace, cudaStream_t stream) {
    EVT_TRY(require_major(10, 10, "a kernel for sm100 needs a card of compute capability 10"));
    if constexpr (std::is_integral_v<ElementA>) {
      int minor = 0;
      EVT_TRY(device_attribute<cudaDevAttrComputeCapabilityMinor>(minor));
      if (minor != 0) return fail(kWrongDevice, "an INT8 kernel for sm100 needs compute capability 10.0");
    }
    EVT_REQUIRE(problem.l < 65536, "l must be below 65536 on sm100");
    Arena arena(workspace);
    auto const [zeros, unused_row] = carve(arena, problem);
    EVT_TRY(problem.replace_empty_operands(zeros, stream));
    if constexpr (!Tiling::kHasD) {
      epilogue.ptr_D = static_cast<D*>(unused_row);
      epilogue.dD = {0, {}, 0};
    }

    typename Kernel::Arguments args;
    args.problem_shape = {problem.m, problem.n, problem.k, problem.l};
    set_operand(args.mainloop.ptr_A, args.mainloop.dA, problem.a);
    set_operand(args.mainloop.ptr_B, args.mainloop.dB, problem.b);
    args.epilogue = epilogue;
    cutlass::gemm::device::GemmUniversalAdapter<Kernel> gemm;
    cutlass::Status const status = gemm.run(args, nullptr, stream);
    return status == cutlass::Status::kSuccess
               ? kSuccess
               : fail(kCudaError, cutlass::cutlassGetStatusString(status));
  }

 private:
  // If no result is D, all of its rows go to one unused row of bytes.
  static std::pair<void*, void*> carve(Arena& arena, Problem const& problem) {
    return {arena.take(problem.zeros_size()), arena.take(Tiling::kHasD ? 0 : problem.n)};
  }
};

}  // namespace evt::sm100
