// For weights that were sorted along k when they were packed. A small kernel first copies a into
// the workspace in the same order, since nothing can pick single elements fast enough for a main loop.
#pragma once

#include "../core/elements.hpp"
#include "../core/launch.hpp"

namespace evt::sm90 {

constexpr int kReorderThreads = 256;

// A block for each row, and a thread for each 8 elements of it. An index out of range reads 0.
template <class Element>
__global__ __launch_bounds__(kReorderThreads) void reorder_kernel(Operand const a, int const rows,
                                                                  int const k,
                                                                  int32_t const* const order,
                                                                  Element* const copy) {
  struct alignas(16) Eight {
    Element values[8];
  };
  admit_next_kernel();
  await_earlier_kernels();
  auto const* const row = static_cast<Element const*>(a.data) + blockIdx.x / rows * a.batch_stride +
                          blockIdx.x % rows * a.stride;
  for (int first = 8 * threadIdx.x; first < k; first += 8 * kReorderThreads) {
    Eight eight;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) {
      unsigned const column = order[first + i];
      eight.values[i] = column < unsigned(k) ? row[column] : 0;
    }
    *reinterpret_cast<Eight*>(copy + int64_t{blockIdx.x} * k + first) = eight;
  }
}

template <class Gemm>
struct Reordered {
  using Arguments = typename Gemm::Arguments;

  static size_t workspace_size(Problem const& problem) {
    Arena arena(nullptr);
    arena.take(copy_size(problem));
    return arena.used() + Gemm::workspace_size(problem);
  }

  static Status launch(Problem problem, Arguments const& epilogue, void* workspace,
                       cudaStream_t stream) {
    Arena arena(workspace);
    auto* const copy = static_cast<uint16_t*>(arena.take(copy_size(problem)));
    if (int64_t const rows = int64_t{problem.l} * problem.m; problem.k > 0) {
      EVT_REQUIRE(is_size(rows), "the product has too many rows");
      EVT_TRY(launch_kernel(reorder_kernel<uint16_t>, {unsigned(rows), kReorderThreads}, stream,
                            problem.a, problem.m, problem.k, problem.order, copy));
      problem.a = {copy, problem.k, int64_t{problem.m} * problem.k};
    }
    return Gemm::launch(problem, epilogue, arena.take(0), stream);
  }

 private:
  static size_t copy_size(Problem const& problem) {
    return sizeof(uint16_t) * problem.l * problem.m * problem.k;
  }
};

}  // namespace evt::sm90
