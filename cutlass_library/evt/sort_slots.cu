// Sorts the slots of an expert layer by expert, for evt/torch/sorting.py.
//
// Each expert has a block, which reads all ids twice: to count, and then to place its own slots.
// That is one launch with no workspace, where a general sort takes a dozen.

#include "core/launch.hpp"

namespace {

constexpr unsigned kAll = 0xffffffff;
constexpr int kAtOnce = 16;  // Loads that each thread has under way.

struct Sorting {
  int count, top, experts;
  int32_t *slots, *tokens, *ends;
};

// Calls `visit(slot, expert)` in all lanes, for a warp's share of the slots. A skipped slot has the
// expert after the last, and one past the end has none.
template <class Id, class Visit>
__device__ void for_slots(Id const* ids, Sorting const& sorting, Visit const& visit) {
  int const share = (sorting.count + blockDim.x - 1) / blockDim.x * 32;
  int const begin = threadIdx.x / 32 * share, end = min(begin + share, sorting.count);
  for (int first = begin; first < end; first += 32 * kAtOnce) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      int const slot = first + 32 * i + threadIdx.x % 32;
      Id const id = slot < end ? ids[slot] : 0;
      experts[i] = slot >= end ? INT32_MAX : 0 <= id && id < sorting.experts ? id : sorting.experts;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) visit(first + 32 * i + int(threadIdx.x % 32), experts[i]);
  }
}

template <class Id>
__global__ __launch_bounds__(1024) void sort_kernel(Id const* ids, Sorting const sorting) {
  int const own = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  evt::admit_next_kernel();
  evt::await_earlier_kernels();

  int lower = 0, equal = 0;
  for_slots(ids, sorting, [&](int, int expert) { lower += expert < own, equal += expert == own; });
  __shared__ int2 counts[32];
  int2 const in_warp{__reduce_add_sync(kAll, lower), __reduce_add_sync(kAll, equal)};
  if (lane == 0) counts[warp] = in_warp;
  __syncthreads();

  int2 const other = lane < blockDim.x / 32 ? counts[lane] : int2{};
  int const end = __reduce_add_sync(kAll, other.x + other.y);
  int place = __reduce_add_sync(kAll, other.x + (lane < warp ? other.y : 0));
  if (threadIdx.x == 0 && own < sorting.experts) sorting.ends[own] = end;
  if (in_warp.y == 0) return;
  for_slots(ids, sorting, [&](int slot, int expert) {
    unsigned const owned = __ballot_sync(kAll, expert == own);
    if (expert == own) {
      int const at = place + __popc(owned & ((1u << lane) - 1));
      sorting.slots[at] = slot;
      sorting.tokens[at] = slot / sorting.top;
    }
    place += __popc(owned);
  });
}

template <class Id>
evt::Status launch(void const* ids, Sorting const& sorting, cudaStream_t stream) {
  evt::Grid const grid{unsigned(sorting.experts + 1), sorting.count > 2048 ? 1024u : 256u};
  return evt::launch_kernel(sort_kernel<Id>, grid, stream, static_cast<Id const*>(ids), sorting);
}

}  // namespace

// Gives null, or what went wrong.
EVT_EXPORT char const* sort_slots(void const* ids, int64_t id_bytes, int64_t count, int64_t top,
                                  int64_t experts, int32_t* slots, int32_t* tokens, int32_t* ends,
                                  cudaStream_t stream) {
  if (!evt::is_size(count)) return "tokens times top must be below 2^31 - 2^16";
  Sorting const sorting{int(count), int(top), int(experts), slots, tokens, ends};
  auto const start = id_bytes == 8 ? launch<int64_t> : launch<int32_t>;
  return start(ids, sorting, stream) == evt::kSuccess ? nullptr : evt::last_error;
}
