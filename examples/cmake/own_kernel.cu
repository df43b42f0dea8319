// evt's visitor types in a kernel that CUTLASS's own builders put together.
#include "gated_residual.hpp"

#pragma nv_diagnostic push
#pragma nv_diag_suppress 20012  // CUTLASS 4.7 marks a defaulted constructor as __device__.
// clang-format off: CUTLASS's headers rely on those before them.
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on
#pragma nv_diagnostic pop

#include <algorithm>

#include "testing.h"

namespace generated = gated_residual_kernel;

using TileShape = cute::Shape<cute::_128, cute::_128, cute::_64>;
using ClusterShape = cute::Shape<cute::_1, cute::_1, cute::_1>;
// 128 rows for the cooperative schedule, and 64 for the others.
using EpilogueTile = cute::Shape<cute::_128, cute::_32>;
using Schedule = cutlass::epilogue::TmaWarpSpecializedCooperative;

// The stages that the builder will choose.
using Descriptor = cutlass::epilogue::collective::detail::EpilogueDescriptor<
    TileShape, EpilogueTile, generated::ElementC, generated::ElementD, Schedule>;
using Tiling = evt::sm90::Tiling<TileShape, EpilogueTile, Descriptor::StagesC, Descriptor::StagesD>;
using Fused = generated::Epilogue<Tiling>;

using CollectiveEpilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape, EpilogueTile,
    /*Accumulator=*/float, /*Compute=*/float, generated::ElementC, generated::StrideC, 8,
    generated::ElementD, generated::StrideD, 8, Schedule, Fused::Callbacks>::CollectiveOp;
static_assert(CollectiveEpilogue::DispatchPolicy::StagesC == Tiling::kLoadStages &&
                  CollectiveEpilogue::DispatchPolicy::StagesD == Tiling::kStoreStages,
              "the nodes' buffers must follow the collective's pipelines");

using CollectiveMainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, cutlass::bfloat16_t,
    cutlass::layout::RowMajor, 8, cutlass::bfloat16_t, cutlass::layout::ColumnMajor, 8, float,
    TileShape, ClusterShape,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(CollectiveEpilogue::SharedStorage)>,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;

using Gemm = cutlass::gemm::device::GemmUniversalAdapter<cutlass::gemm::kernel::GemmUniversal<
    cute::Shape<int, int, int, int>, CollectiveMainloop, CollectiveEpilogue>>;

void require(evt::Status status) {
  if (status != evt::kSuccess) fail(evt::last_error);
}

void require(cutlass::Status status) {
  if (status != cutlass::Status::kSuccess) fail(cutlass::cutlassGetStatusString(status));
}

void run(generated::Arguments const& args, cudaStream_t stream) {
  require(generated::check(args));

  // Reductions keep partial results in a workspace. Over a null pointer, an arena only measures.
  evt::Arena measure(nullptr);
  Fused::carve(args, measure);
  Buffer<char> const partials(measure.used());
  evt::Arena arena(partials.data());
  auto const scratch = Fused::carve(args, arena);

  Gemm::Arguments gemm_args{};
  gemm_args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  gemm_args.problem_shape = {int(args.m), int(args.n), int(args.k), 1};
  gemm_args.mainloop.ptr_A = static_cast<cutlass::bfloat16_t const*>(args.a);
  gemm_args.mainloop.dA = {args.a_stride_m, {}, 0};
  gemm_args.mainloop.ptr_B = static_cast<cutlass::bfloat16_t const*>(args.b);
  gemm_args.mainloop.dB = {args.b_stride_n, {}, 0};
  gemm_args.epilogue = Fused::arguments<CollectiveEpilogue::Arguments>(args, scratch);

  Buffer<char> const workspace(Gemm::get_workspace_size(gemm_args));
  require(Gemm::can_implement(gemm_args));
  require(Gemm{}.run(gemm_args, workspace.data(), stream));
  require(Fused::finish(args, scratch, stream));
  require(cudaStreamSynchronize(stream));
}

int main() {
  int major = 0;
  require(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  if (major != 9) {
    std::puts("gated_residual: skipped, as it needs a card of compute capability 9.0");
    return 77;
  }

  constexpr int m = Product::m, n = Product::n;
  Product product;
  Buffer<bf16> residual(m * n, product.random), gate(m * n, product.random);
  Buffer<bf16> bias(n, product.random), hidden(m * n), pre(m * n);
  Buffer<float> peak(m);

  generated::Arguments args = gated_residual_defaults();
  args.m = m, args.n = n, args.k = Product::k;
  generated::dense_strides(args);
  args.a = product.a.data();
  args.b = product.b.data();
  args.residual = residual.data();
  args.gate = gate.data();
  args.bias = bias.data();
  args.hidden = hidden.data();
  args.pre = pre.data();
  args.peak = peak.data();
  run(args, nullptr);
  hidden.fetch();
  pre.fetch();
  peak.fetch();

  for (int row = 0; row < m; ++row) {
    double highest = -INFINITY;
    for (int column = 0; column < n; ++column) {
      int const i = row * n + column;
      double const x = product.at(row, column) + bias[column], y = residual[i] + x * gate[i];
      expect("pre", pre[i], x, kRounding * std::abs(x));
      expect("hidden", hidden[i], y, kRounding * std::abs(y));
      highest = std::max(highest, y);
    }
    expect("peak", peak[row], highest, 0);
  }
  std::puts("gated_residual: ok");
}
