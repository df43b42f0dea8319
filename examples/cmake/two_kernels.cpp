// Calls two generated functions through their C headers, and checks what they give.
#include "linear_gelu.h"
#include "residual_rms.h"
#include "testing.h"

constexpr int m = Product::m, n = Product::n, k = Product::k;

void run_linear_gelu(Product& product, int rows, cudaStream_t stream) {
  Buffer<bf16> bias(n, product.random), out(rows * n);

  linear_gelu_arguments args = linear_gelu_defaults();
  args.m = rows, args.n = n, args.k = k;
  linear_gelu_dense_strides(&args);
  args.a = product.a.data();
  args.b = product.b.data();
  args.bias = bias.data();
  args.out = out.data();

  // Its size is that of the kernel which these sizes get.
  Buffer<char> const workspace(linear_gelu_workspace_size(&args));
  if (linear_gelu_launch(&args, workspace.data(), workspace.size(), stream)) {
    fail(linear_gelu_error());
  }
  require(cudaStreamSynchronize(stream));
  out.fetch();

  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < n; ++column) {
      double const x = product.at(row, column) + bias[column];
      double const gelu = x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
      // The hardware's fast tanh is good to 10 bits.
      double const allowed = kRounding * std::abs(gelu) + std::abs(x) / 1024;
      expect("out", out[row * n + column], gelu, allowed);
    }
  }
  std::printf("linear_gelu at m = %d: ok\n", rows);
}

void give_a_bad_argument(cudaStream_t stream) {
  linear_gelu_arguments args = linear_gelu_defaults();
  args.m = m, args.n = n, args.k = k;
  linear_gelu_dense_strides(&args);  // But no addresses.
  if (linear_gelu_launch(&args, nullptr, 0, stream) != 1) fail("a bad argument was not refused");
  std::printf("linear_gelu refuses a bad argument: %s\n", linear_gelu_error());
}

void run_residual_rms(Product& product, cudaStream_t stream) {
  Buffer<bf16> residual(m * n, product.random), hidden(m * n);
  Buffer<float> inverse_rms(m);

  residual_rms_arguments args = residual_rms_defaults();
  args.m = m, args.n = n, args.k = k;
  residual_rms_dense_strides(&args);
  args.a = product.a.data();
  args.b = product.b.data();
  args.residual = residual.data();
  args.eps = 0.25f;  // In place of the default.
  args.hidden = hidden.data();
  args.inverse_rms = inverse_rms.data();

  Buffer<char> const workspace(residual_rms_workspace_size(&args));
  if (residual_rms_launch(&args, workspace.data(), workspace.size(), stream)) {
    fail(residual_rms_error());
  }
  require(cudaStreamSynchronize(stream));
  hidden.fetch();
  inverse_rms.fetch();

  for (int row = 0; row < m; ++row) {
    double squares = 0;
    for (int column = 0; column < n; ++column) {
      double const x = product.at(row, column) + residual[row * n + column];
      expect("hidden", hidden[row * n + column], x, kRounding * std::abs(x));
      squares += x * x;
    }
    double const expected = 1 / std::sqrt(squares / n + args.eps);
    expect("inverse_rms", inverse_rms[row], expected, 1e-5 * expected);
  }
  std::puts("residual_rms: ok");
}

int main() {
  cudaStream_t stream;
  require(cudaStreamCreate(&stream));
  Product product;
  for (int rows : {1, 16, m}) run_linear_gelu(product, rows, stream);
  give_a_bad_argument(stream);
  run_residual_rms(product, stream);
  require(cudaStreamDestroy(stream));
}
