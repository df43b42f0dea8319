// Makes the emitted C function a PyTorch op. It includes neither CUTLASS nor evt's headers.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "linear_gelu.h"

namespace {

at::Tensor linear_gelu(at::Tensor const& x, at::Tensor const& weight, at::Tensor const& bias) {
  // The C function checks sizes, strides and alignment, but cannot see what the addresses hold.
  TORCH_CHECK(x.dim() == 2 && weight.dim() == 2 && bias.dim() == 1 &&
                  weight.size(1) == x.size(1) && bias.size(0) == weight.size(0),
              "linear_gelu takes x[m, k], weight[n, k] and bias[n]");
  for (at::Tensor const& tensor : {x, weight, bias}) {
    TORCH_CHECK(tensor.scalar_type() == at::kBFloat16, "linear_gelu takes bfloat16");
    TORCH_CHECK(tensor.device() == x.device(), "linear_gelu takes tensors on one device");
    TORCH_CHECK(tensor.stride(-1) == 1, "linear_gelu takes tensors whose last stride is 1");
  }
  c10::cuda::CUDAGuard const guard(x.device());
  at::Tensor out = at::empty({x.size(0), weight.size(0)}, x.options());

  linear_gelu_arguments args = linear_gelu_defaults();
  args.m = x.size(0), args.n = weight.size(0), args.k = x.size(1);
  args.a = x.const_data_ptr(), args.a_stride_m = x.stride(0);
  args.b = weight.const_data_ptr(), args.b_stride_n = weight.stride(0);
  args.bias = bias.const_data_ptr();
  args.out = out.mutable_data_ptr(), args.out_stride_m = out.stride(0);

  // PyTorch reuses this memory only in the stream's order, so it may be freed on return.
  size_t const bytes = linear_gelu_workspace_size(&args);
  at::Tensor const workspace = at::empty({int64_t(bytes)}, x.options().dtype(at::kByte));
  cudaStream_t const stream = c10::cuda::getCurrentCUDAStream();
  int const status = linear_gelu_launch(&args, workspace.mutable_data_ptr(), bytes, stream);
  TORCH_CHECK(status == 0, linear_gelu_error());
  return out;
}

}  // namespace

TORCH_LIBRARY(fused_linear, library) {
  library.def("linear_gelu(Tensor x, Tensor weight, Tensor bias) -> Tensor");
}

TORCH_LIBRARY_IMPL(fused_linear, CUDA, library) { library.impl("linear_gelu", &linear_gelu); }
