// Where a thread's values lie in an SM90 tile: the layout of a warp group's accumulators.
#pragma once

// clang-format off: CUTLASS's headers rely on those before them.
#include "sm90_visitor.hpp"
#include <cutlass/gemm/collective/builders/sm90_common.inl>
#include <cutlass/epilogue/collective/builders/sm90_common.inl>
// clang-format on

namespace evt::sm90 {

// The epilogue tile has 128 rows for a cooperative kernel, and 64 for the others. The stages are
// the collective epilogue's StagesC and StagesD.
template <class TileShape, class EpilogueTile, int kLoadStages_, int kStoreStages_,
          bool kGrouped = false>
struct Tiling : Subtiles<TileShape, EpilogueTile, 2 * cute::size<0>(EpilogueTile{}), kGrouped> {
  static constexpr int kLoadStages = kLoadStages_, kStoreStages = kStoreStages_;
  static constexpr int kRows = 2, kColumns = cute::size<1>(EpilogueTile{}) / 4;
  static constexpr int kRun = 2, kLanesPerRow = 4;

  CUTLASS_HOST_DEVICE static constexpr int index(int r, int c) { return c / 2 * 4 + r * 2 + c % 2; }
  CUTLASS_HOST_DEVICE static constexpr int row_offset(int r) { return 8 * r; }
  CUTLASS_HOST_DEVICE static constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }
  CUTLASS_DEVICE static int first_row(unsigned thread) { return thread / 32 * 16 + thread % 32 / 4; }
  CUTLASS_DEVICE static int first_column(unsigned thread) { return thread % 4 * 2; }

  template <class Element, class Stride>
  using SmemAtom = decltype(cutlass::gemm::collective::detail::ss_smem_selector<
                            std::is_same_v<Stride, RowMajor> ? cute::GMMA::Major::K
                                                             : cute::GMMA::Major::MN,
                            Element, decltype(cute::size<0>(EpilogueTile{})),
                            decltype(cute::size<1>(EpilogueTile{}))>());
  template <class Element, class Stride>
  using LoadOp = decltype(cutlass::epilogue::collective::detail::sm90_get_smem_load_op_for_source<
                          Stride, Element, EpilogueTile>());
  template <class Element, class Stride>
  using StoreOp =
      decltype(cutlass::epilogue::collective::detail::sm90_get_smem_store_op_for_accumulator<
               Stride, Element, EpilogueTile>());
};

}  // namespace evt::sm90
