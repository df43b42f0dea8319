// What the programs need to make inputs and to check results.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

using bf16 = __nv_bfloat16;

// The relative error of rounding to bf16.
constexpr double kRounding = 1.0 / 256;

[[noreturn]] inline void fail(char const* message) {
  std::fprintf(stderr, "failed: %s\n", message);
  std::exit(1);
}

inline void require(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}

// Device memory with a copy on the host. It starts as NaNs, or as random numbers.
template <class T>
class Buffer {
 public:
  explicit Buffer(size_t size) : host_(size) {
    if (size == 0) return;
    require(cudaMalloc(&device_, size * sizeof(T)));
    require(cudaMemset(device_, 0xff, size * sizeof(T)));
  }
  Buffer(size_t size, std::mt19937& random) : Buffer(size) {
    // Quarters multiply and add exactly, so the product itself has no error to allow for.
    for (T& value : host_) value = T(float(int(random() % 9) - 4) / 4);
    require(cudaMemcpy(device_, host_.data(), size * sizeof(T), cudaMemcpyHostToDevice));
  }
  Buffer(Buffer const&) = delete;
  ~Buffer() { cudaFree(device_); }

  void fetch() {
    require(cudaMemcpy(host_.data(), device_, size() * sizeof(T), cudaMemcpyDeviceToHost));
  }

  T* data() const { return device_; }
  size_t size() const { return host_.size(); }
  double operator[](size_t i) const { return float(host_[i]); }

 private:
  T* device_ = nullptr;
  std::vector<T> host_;
};

// Random inputs, at sizes that are no multiples of a tile, and their product on the host.
struct Product {
  static constexpr int m = 300, n = 328, k = 136;
  std::mt19937 random;
  Buffer<bf16> a{m * k, random}, b{n * k, random};

  double at(int row, int column) const {
    double sum = 0;
    for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[column * k + i];
    return sum;
  }
};

inline void expect(char const* name, double actual, double expected, double allowed) {
  if (std::abs(actual - expected) <= allowed) return;
  std::fprintf(stderr, "failed: %s is %g, not %g\n", name, actual, expected);
  std::exit(1);
}
