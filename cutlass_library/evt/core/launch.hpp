// The host's side of a launch: statuses, checks, the workspace, and the launch itself.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <initializer_list>

#include "one_version.hpp"

#define EVT_EXPORT extern "C" __attribute__((visibility("default")))

#define EVT_TRY(...)                                              \
  do {                                                            \
    if (evt::Status const failed = (__VA_ARGS__)) return failed;  \
  } while (false)

#define EVT_REQUIRE(condition, message)                                 \
  do {                                                                  \
    if (!(condition)) return evt::fail(evt::kBadArgument, message);     \
  } while (false)

namespace evt {

enum Status : int { kSuccess = 0, kBadArgument = 1, kWrongDevice = 2, kCudaError = 3 };

inline namespace thread_state {  // See one_version.hpp.
inline thread_local char const* last_error = "";
}

inline Status fail(Status status, char const* message) {
  last_error = message;
  return status;
}

inline Status check(cudaError_t error) {
  if (error == cudaSuccess) return kSuccess;
  cudaGetLastError();  // It is reported here, so the next call must not find it.
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    return fail(kWrongDevice, "the kernel was not compiled for this card");
  }
  return fail(kCudaError, cudaGetErrorString(error));
}

// Coordinates are ints, and tiles reach a little past the end.
constexpr int64_t kMaxSize = (int64_t{1} << 31) - (1 << 16);

inline bool is_size(int64_t size) { return 0 <= size && size <= kMaxSize; }

inline bool is_multiple(int64_t size, int64_t unit) { return unit ? size % unit == 0 : size == 0; }

inline bool is_aligned(void const* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// A stride or a length, with the name of its axis.
struct Along {
  char const* axis;
  int64_t value;
};

// That kBytes divide a tensor's address, and kElements its strides and its contiguous axis.
template <int kElements, int kBytes>
Status check_aligned(char const* name, void const* address,
                     std::initializer_list<Along> strides = {}, Along length = {}) {
  auto const refuse = [&](char const* rule, char const* axis, int unit) {
    static thread_local char message[400];
    char const* const way_out = kElements > 1 ? ", or its spec needs a smaller align" : "";
    std::snprintf(message, sizeof message, rule, name, axis, unit, way_out);
    return fail(kBadArgument, message);
  };
  if (!is_aligned(address, kBytes)) {
    return refuse("%s%s must start at a multiple of %d bytes%s", "", kBytes);
  }
  for (auto const [axis, stride] : strides) {
    // TMA takes strides below 2^40 bytes.
    if (stride < 0 || stride >= (int64_t{1} << 38) || stride % kElements) {
      return refuse("the stride of %s along %s must be a multiple of %d%s", axis, kElements);
    }
  }
  if (length.value % kElements == 0) return kSuccess;
  return refuse("for %s, %s must be a multiple of %d%s", length.axis, kElements);
}

inline int64_t ceil_div(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

// Hands out the parts of a workspace. Over a null pointer, it only measures.
class Arena {
 public:
  static constexpr int kAlignment = 256;

  explicit Arena(void* workspace) : base_(reinterpret_cast<uintptr_t>(workspace)) {}

  void* take(size_t bytes) {
    size_t const start = used_;
    used_ += ceil_div(bytes, kAlignment) * kAlignment;
    return reinterpret_cast<void*>(base_ + start);
  }
  size_t used() const { return used_; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

inline Status check_workspace(void const* workspace, size_t size, size_t needed) {
  if (needed == 0) return kSuccess;
  EVT_REQUIRE(workspace != nullptr && size >= needed, "the workspace is too small");
  EVT_REQUIRE(is_aligned(workspace, Arena::kAlignment), "the workspace must be aligned to 256 bytes");
  return kSuccess;
}

// Whether the rows of a batch are evenly spaced. If so, `row_stride` is then their spacing.
inline bool merge_rows(int64_t rows, int64_t batch_stride, int64_t& row_stride) {
  if (rows == 1) row_stride = batch_stride;
  return batch_stride == rows * row_stride;
}

inline bool merge_rows(int64_t rows, int64_t batch_stride, int const& fixed_row_stride) {
  return batch_stride == rows * fixed_row_stride;
}

// One of several axes that a kernel walks as one. They are listed from the innermost on.
struct Axis {
  int64_t extent, stride;
};

inline int64_t spacing(std::initializer_list<Axis> axes) {
  for (auto const [extent, stride] : axes) {
    if (extent > 1) return stride;
  }
  return 0;
}

inline bool is_evenly_spaced(std::initializer_list<Axis> axes) {
  int64_t expected = spacing(axes);
  for (auto const [extent, stride] : axes) {
    if (extent > 1 && stride != expected) return false;
    expected *= extent;
  }
  return true;
}

// A 32-bit word for each block of an operand. Its lines are a's rows, or b's columns.
struct Scales {
  void const* data;
  int64_t line_stride, depth_stride, batch_stride;
};

// One of the matrices a and b.
struct Operand {
  void const* data;
  int64_t stride;  // Of the axis that is not contiguous.
  int64_t batch_stride;
  Scales scales = {};
};

// Which rows of a the product takes, if it gathers them.
struct Gather {
  void const* rows;
  int count;  // Of a's own rows.
};

// Where b is several tensors side by side, one of them.
struct PartOfB {
  Operand operand;
  int columns;
};

constexpr int kMaxParts = 8;

struct Problem {
  int m, n, k, l;
  Operand a = {}, b = {};
  PartOfB parts[kMaxParts] = {};
  void const* offsets = nullptr;  // Where each group's rows end, in a grouped product.
  Gather gather = {};
  int32_t const* order = nullptr;  // The column of a for each step along k, if b is reordered.

  bool is_empty() const { return m == 0 || n == 0 || l == 0; }

  // CUTLASS's main loops cannot take k = 0, so the operands are then a little stretch of zeros, read
  // over and over. It is as long as the longest contiguous axis, in the widest type.
  size_t zeros_size() const { return k > 0 ? 0 : size_t(m > n ? m : n) * 4 + 64; }

  Status replace_empty_operands(void* zeros, cudaStream_t stream) {
    if (k > 0) return kSuccess;
    EVT_TRY(check(cudaMemsetAsync(zeros, 0, zeros_size(), stream)));
    a = b = {zeros, 0, 0};
    k = 16;
    return kSuccess;
  }
};

// A positive number that is worked out once for each device.
class PerDevice {
 public:
  // `compute(device, value)` returns a status.
  template <class Compute>
  Status get(int& value, Compute const& compute) {
    int device = 0;
    EVT_TRY(check(cudaGetDevice(&device)));
    value = device < kDevices ? values_[device].load() : 0;
    if (value > 0) return kSuccess;
    EVT_TRY(compute(device, value));
    if (device < kDevices) values_[device] = value;
    return kSuccess;
  }

 private:
  static constexpr int kDevices = 64;
  std::atomic<int> values_[kDevices] = {};
};

template <cudaDeviceAttr kAttribute>
Status device_attribute(int& value) {
  static PerDevice known;
  return known.get(value, [](int device, int& found) {
    return check(cudaDeviceGetAttribute(&found, kAttribute, device));
  });
}

inline Status require_major(int lowest, int highest, char const* message) {
  int major = 0;
  EVT_TRY(device_attribute<cudaDevAttrComputeCapabilityMajor>(major));
  return lowest <= major && major <= highest ? kSuccess : fail(kWrongDevice, message);
}

// Every kernel calls this before it touches memory. From SM90 on, a kernel may be launched while the
// one before still runs, and this waits until that is complete and its writes are visible.
__device__ __forceinline__ void await_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once all blocks have called this, the next kernel may be launched.
__device__ __forceinline__ void admit_next_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Grid {
  dim3 blocks, threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // Blocks, along x.
};

// A launch's configuration, with the attributes that it points to.
struct LaunchConfig : cudaLaunchConfig_t {
  cudaLaunchAttribute attributes[2] = {};

  LaunchConfig(Grid const& grid, cudaStream_t stream)
      : cudaLaunchConfig_t{grid.blocks, grid.threads, grid.shared_bytes, stream, attributes, 0} {}
  LaunchConfig(LaunchConfig const&) = delete;

  void set_cluster(unsigned blocks) {
    attributes[numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[numAttrs++].val.clusterDim = {blocks, 1, 1};
  }
  void allow_early_launch() {
    attributes[numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
};

template <class Kernel>
Status allow_shared_memory(Kernel* kernel, size_t bytes) {
  return check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(bytes)));
}

template <class... Parameters>
Status launch_kernel(void (*kernel)(Parameters...), Grid const& grid, cudaStream_t stream,
                     Parameters const&... arguments) {
  // Code compiled for an older card has no wait in it, whichever card runs it.
  static PerDevice compiled_for;
  int architecture = 0;
  EVT_TRY(compiled_for.get(architecture, [&](int, int& found) {
    cudaFuncAttributes attributes;
    EVT_TRY(check(cudaFuncGetAttributes(&attributes, kernel)));
    found = attributes.ptxVersion;
    return kSuccess;
  }));

  LaunchConfig config(grid, stream);
  if (grid.cluster > 1) config.set_cluster(grid.cluster);
  if (architecture >= 90) config.allow_early_launch();
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  return check(cudaLaunchKernelExC(&config, reinterpret_cast<void const*>(kernel), addresses));
}

}  // namespace evt
