// TMA, the engine that copies boxes of a tensor between global and shared memory.
#pragma once

#include <cuda.h>

#include "../core/elements.hpp"
#include "../core/launch.hpp"
#include "../sm100/small_tensor_map.hpp"
#include "ptx.hpp"

namespace evt::sm90 {

// An axis of a tensor, and how much of it a box spans. All three count elements.
struct Mode {
  int64_t extent, stride;
  int box;
};

namespace detail {

// Through the runtime, so that no program has to link the driver.
inline decltype(&cuTensorMapEncodeTiled) find_encoder() {
  static void* const found = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return function;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
}

}  // namespace detail

// How L2 treats what is loaded, in the encoding of `createpolicy`.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

// clang-format off
// PTX spells the rank out, and lists that many coordinates. They are operands 0 to 4 here.
#define EVT_TMA_OF_RANK(rank, list, opcode, before, after, ...)                              \
  if constexpr (kRank == rank)                                                               \
  asm volatile(opcode "." #rank "d" before "[%5, {" list "}]" after ";"                      \
               :: "r"(at[0]), "r"(at[1]), "r"(at[2 % kRank]), "r"(at[3 % kRank]),            \
                  "r"(at[4 % kRank]), "l"(this) __VA_ARGS__ : "memory")
#define EVT_TMA(...)                                 \
  EVT_TMA_OF_RANK(2, "%0, %1", __VA_ARGS__);         \
  EVT_TMA_OF_RANK(3, "%0, %1, %2", __VA_ARGS__);     \
  EVT_TMA_OF_RANK(4, "%0, %1, %2, %3", __VA_ARGS__); \
  EVT_TMA_OF_RANK(5, "%0, %1, %2, %3, %4", __VA_ARGS__)
// clang-format on

// TMA's description of a tensor and of the box that one copy moves. It must lie in a kernel's
// `__grid_constant__` parameter.
template <int kRank>
class TensorMap {
  static_assert(2 <= kRank && kRank <= 5);

 public:
  using Corner = int const (&)[kRank];

  // Mode 0 is contiguous. In shared memory, a box's lines along it are swizzled as widely as they
  // are long. With `kAsTf32` TMA rounds floats; otherwise it copies bits.
  template <class Element, bool kAsTf32 = false>
  Status describe(void const* data, Mode const (&modes)[kRank]) {
    constexpr int kSize = kSizeOf<Element>;
    constexpr auto kType = kAsTf32      ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                           : kSize == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                           : kSize == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                        : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    cuuint64_t extents[kRank], strides[kRank];
    cuuint32_t box[kRank], steps[kRank];
    for (int i = 0; i < kRank; ++i) {
      extents[i] = modes[i].extent;
      strides[i] = modes[i].stride * kSize;
      box[i] = modes[i].box;
      steps[i] = 1;
    }
    int const line = modes[0].box * kSize;
    auto const swizzle = line == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : line == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                         : line == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                      : CU_TENSOR_MAP_SWIZZLE_NONE;
    auto* const encoder = detail::find_encoder();
    if (!encoder) return fail(kCudaError, "the CUDA driver has no cuTensorMapEncodeTiled");
    auto const encode = [&] {
      return encoder(&map_, kType, kRank, const_cast<void*>(data), extents, strides + 1, box, steps,
                     CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    CUresult result = encode();
    if (result == CUDA_ERROR_INVALID_CONTEXT) {
      EVT_TRY(check(cudaFree(nullptr)));  // Gives a new thread its context.
      result = encode();
    }
    EVT_REQUIRE(result == CUDA_SUCCESS,
                "TMA cannot take the address, sizes or strides of a tensor");
    int major = 0;
    EVT_TRY(device_attribute<cudaDevAttrComputeCapabilityMajor>(major));
    if (major > 9) mend_small_tensor_map(map_, kType, kRank, extents, strides + 1);
    return kSuccess;
  }

  CUTLASS_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Brings a box into L2. That is safe at any time, since L2 sees every write.
  CUTLASS_DEVICE void prefetch(Corner at) const {
    EVT_TMA("cp.async.bulk.prefetch.tensor", ".L2.global ", "", );
  }

  // What lies outside the tensor is filled with zeros, and counts at the barrier too.
  CUTLASS_DEVICE void load(Corner at, unsigned to, Barrier const& barrier,
                           Eviction eviction = Eviction::kNormal) const {
    EVT_TMA("cp.async.bulk.tensor",
            ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6], ",
            ", [%7], %8", , "r"(to), "r"(barrier.address()), "l"(uint64_t(eviction)));
  }

  // The same into each block of the cluster that has a bit in `ranks`.
  CUTLASS_DEVICE void multicast(Corner at, unsigned to, Barrier const& barrier, uint16_t ranks,
                                Eviction eviction) const {
    EVT_TMA("cp.async.bulk.tensor",
            ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
            ".L2::cache_hint [%6], ",
            ", [%7], %8, %9", , "r"(to), "r"(barrier.address()), "h"(ranks),
            "l"(uint64_t(eviction)));
  }

  // What lies outside the tensor is left out.
  CUTLASS_DEVICE void store(Corner at, unsigned from) const {
    EVT_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group ", ", [%6]", , "r"(from));
  }

 private:
  CUtensorMap map_;
};

#undef EVT_TMA
#undef EVT_TMA_OF_RANK

// Makes a batch of the stores that this thread has started since the last one.
CUTLASS_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the last `kPending` batches have read their shared memory.
template <int kPending>
CUTLASS_DEVICE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace evt::sm90
