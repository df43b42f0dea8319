// A GEMM with a bias, written the usual way: with CUTLASS's builders and its device adapter.
// build_time.py times its compile.
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace epilogue = cutlass::epilogue;
namespace fusion = epilogue::fusion;
namespace gemm = cutlass::gemm;
using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using Element = cutlass::bfloat16_t;
using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
using Tree = fusion::Sm90EVT<
    fusion::Sm90Compute<cutlass::plus, Element, float, cutlass::FloatRoundStyle::round_to_nearest>,
    fusion::Sm90AccFetch, fusion::Sm90RowBroadcast<0, Tile, Element, float>>;
using Epilogue = epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float, float, void,
    RowMajor, 8, Element, RowMajor, 8, epilogue::TmaWarpSpecializedCooperative, Tree>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, Element, RowMajor, 8, Element, ColumnMajor, 8, float, Tile, Cluster,
    gemm::collective::StageCount<4>, gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Gemm = gemm::device::GemmUniversalAdapter<
    gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>>;

cutlass::Status launch(Gemm::Arguments const& arguments) {
  return Gemm().run(arguments, nullptr, nullptr);
}
