// Where a thread's values lie in an SM100 tile: each of 128 threads reads one row from TMEM.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "../sm90/collective.hpp"

namespace evt::sm100 {

namespace builders = cutlass::epilogue::collective::detail;

// `MmaTile` has 128 rows for each SM that works on it. D is row-major, or void.
template <class MmaTile_, class EpilogueTile, class Accumulator_, class ElementC_, class StrideC_,
          class ElementD_>
struct Tiling
    : sm90::CollectiveTiling<cute::Shape<cute::_128, decltype(cute::size<1>(MmaTile_{})),
                                         decltype(cute::size<2>(MmaTile_{}))>,
                             EpilogueTile, 128> {
  using MmaTile = MmaTile_;
  using Accumulator = Accumulator_;
  using ElementC = ElementC_;
  using StrideC = StrideC_;
  // This epilogue cannot do without a D.
  static constexpr bool kHasD = !std::is_void_v<ElementD_>;
  using ElementD = std::conditional_t<kHasD, ElementD_, uint8_t>;
  static constexpr bool kIsPaired = cute::size<0>(MmaTile{}) == 256;
  using Schedule = std::conditional_t<kIsPaired, cutlass::epilogue::TmaWarpSpecialized2Sm,
                                      cutlass::epilogue::TmaWarpSpecialized1Sm>;
  using Descriptor =
      builders::Sm100EpilogueDescriptor<cutlass::arch::OpClassTensorOp, MmaTile, EpilogueTile,
                                        Accumulator, ElementC, ElementD, Schedule, StrideC,
                                        sm90::RowMajor, false, false>;

  static constexpr int kLoadStages = Descriptor::StagesC, kStoreStages = Descriptor::StagesD;
  static constexpr int kRows = 1, kColumns = cute::size<1>(EpilogueTile{});
  static constexpr int kRun = kColumns, kRowLanes = 0;
  static constexpr bool kIsInMatrices = false;
  static_assert(std::is_same_v<typename Descriptor::AccLoadOp,
                               decltype(cute::TMEM::op_repeater<cute::SM100_TMEM_LOAD_32dp32b1x,
                                                                kColumns * 32>())>,
                "evt's nodes need each thread to hold one row");

  CUTLASS_HOST_DEVICE static constexpr int index(int, int c) { return c; }
  CUTLASS_HOST_DEVICE static constexpr int row_offset(int) { return 0; }
  CUTLASS_HOST_DEVICE static constexpr int column_offset(int c) { return c; }
  CUTLASS_DEVICE static int first_row(unsigned thread) { return thread; }
  CUTLASS_DEVICE static int first_column(unsigned) { return 0; }

  template <class Element, class Stride>
  using SmemAtom =
      typename builders::Sm100AuxLoadDescriptor<Descriptor, Stride, Element>::SmemLayoutAtom;
  template <class Element, class Stride>
  using LoadOp = typename builders::Sm100AuxLoadDescriptor<Descriptor, Stride, Element>::CopyOpS2R;
  template <class Element, class Stride>
  using StoreOp = typename builders::Sm100AuxStoreDescriptor<Descriptor, Stride, Element>::CopyOpR2S;
};

// CUTLASS's TMA nodes, with the stages, layouts and copy instructions that suit the tiling.
template <class Tiling, class Element, class Stride>
using AuxLoad =
    sm90::fusion::Sm90AuxLoad<Tiling::kLoadStages, typename Tiling::EpilogueTile, Element, Stride,
                              typename Tiling::template SmemAtom<Element, Stride>,
                              typename Tiling::template LoadOp<Element, Stride>,
                              16 / sizeof(Element), /*EnableNullptr=*/false>;

template <class Tiling, class Element, class Stride>
using AuxStore =
    sm90::fusion::Sm90AuxStore<Tiling::kStoreStages, typename Tiling::EpilogueTile, Element,
                               cutlass::FloatRoundStyle::round_to_nearest, Stride,
                               typename Tiling::template SmemAtom<Element, Stride>,
                               typename Tiling::template StoreOp<Element, Stride>,
                               16 / sizeof(Element), /*EnableNullptr=*/false>;

}  // namespace evt::sm100
