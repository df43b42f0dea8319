// The rows past a grouped product's last offset, which only the device knows: keeping stores out of
// them, and zeroing them.
#pragma once

#include "launch.hpp"
#include "sizes.hpp"

namespace evt {

// Null if there are no groups.
template <class Offset>
Offset const* last_offset(Offset const* offsets, int64_t groups) {
  return groups > 0 ? offsets + groups - 1 : nullptr;
}

// For a finisher, which knows no groups: here group 0 owns the rows of them all.
template <class Offset>
GroupedExtent<Offset> all_groups(int rows, int columns, Offset const* offsets, int64_t groups) {
  return {{groups > 0 ? rows : 0, columns}, last_offset(offsets, groups)};
}

// A tensor with no gaps, whose leading axis is the product's rows.
struct Rows {
  char* data;
  int64_t count, bytes_each;
};

// Few blocks, since most tails are short, and the next GEMM needs whole multiprocessors.
constexpr int kClearThreads = 512, kClearBlocks = 64;

template <class Offset>
__global__ __launch_bounds__(kClearThreads) void clear_tail_kernel(Rows const rows,
                                                                   Offset const* last) {
  using Chunk = uint4;
  admit_next_kernel();
  await_earlier_kernels();
  int64_t const kept = last ? max(*last, Offset{0}) : 0;
  if (kept >= rows.count) return;
  char* const tail = rows.data + kept * rows.bytes_each;
  int64_t const size = (rows.count - kept) * rows.bytes_each;
  // Single bytes up to the first whole chunk, and after the last.
  int64_t const to_aligned = -reinterpret_cast<uintptr_t>(tail) % sizeof(Chunk);
  int64_t const head = to_aligned < size ? to_aligned : size;
  int64_t const chunks = (size - head) / sizeof(Chunk), rest = head + chunks * sizeof(Chunk);
  int const thread = blockIdx.x * kClearThreads + threadIdx.x;
  if (thread < head) tail[thread] = 0;
  if (thread < size - rest) tail[rest + thread] = 0;
  for (int64_t i = thread; i < chunks; i += gridDim.x * kClearThreads) {
    reinterpret_cast<Chunk*>(tail + head)[i] = Chunk{};
  }
}

template <class Offset>
Status clear_tail(Rows const& rows, Offset const* last, cudaStream_t stream) {
  int64_t const blocks = ceil_div(rows.count * rows.bytes_each, kClearThreads * sizeof(uint4));
  if (blocks == 0) return kSuccess;
  // With the GEMM's split between shared memory and L1, a multiprocessor need not switch.
  static PerDevice carveout;
  int percent = 0;
  EVT_TRY(carveout.get(percent, [](int, int& chosen) {
    chosen = cudaSharedmemCarveoutMaxShared;
    return check(cudaFuncSetAttribute(clear_tail_kernel<Offset>,
                                      cudaFuncAttributePreferredSharedMemoryCarveout, chosen));
  }));
  Grid const grid{unsigned(blocks < kClearBlocks ? blocks : kClearBlocks), kClearThreads};
  return launch_kernel(clear_tail_kernel<Offset>, grid, stream, rows, last);
}

}  // namespace evt
