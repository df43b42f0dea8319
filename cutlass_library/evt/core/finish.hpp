// The small kernels that follow the GEMM: they combine partial results, and do the math after that.
#pragma once

#include "../ops/reduce.hpp"
#include "dag.hpp"
#include "launch.hpp"
#include "sizes.hpp"
#include "tuple.hpp"

namespace evt {

// In a block, x runs over the points of the domain, and y over slices of each one's partials.
constexpr int kFinishThreads = 256;

// Some rows of partials. The next four types say which of them belong to the point (l, row).
struct Span {
  int first, count;
};

struct AllRows {
  template <class Reducer>
  CUTLASS_DEVICE static Span span(Partials<Reducer> const& partials, int, int) {
    return {0, partials.extents[1]};
  }
};

// Each block of `kBlock` rows has `kPartialRows` rows of partials.
template <int kBlock, int kPartialRows>
struct BlockRows {
  template <class Reducer>
  CUTLASS_DEVICE static Span span(Partials<Reducer> const&, int, int row) {
    return {row / kBlock * kPartialRows, kPartialRows};
  }
};

// Group l's, where each of its rows is a row of partials.
template <class Offset>
struct GroupRows {
  GroupedExtent<Offset> extent;

  CUTLASS_DEVICE static Span span(GroupRows const& groups, int l, int) {
    int const start = groups.extent.end_of(l - 1);
    return {start, max(groups.extent.end_of(l) - start, 0)};
  }
};

// Group l's, where its tiles leave bands: the one that starts at `row` leaves those numbered as if
// it were tile `row / kTileRows + l`. No two tiles meet there, unless offsets decrease.
template <class Offset, class Tiling>
struct GroupBands {
  GroupedExtent<Offset> extent;

  CUTLASS_DEVICE static Span span(GroupBands const& groups, int l, int) {
    constexpr int kRows = Tiling::kTileRows, kBands = Tiling::kRowBands;
    int const start = groups.extent.end_of(l - 1), end = groups.extent.end_of(l);
    int const first_row = start & -Tiling::kRowAlignment;
    int const tiles = end > start ? (end - first_row + kRows - 1) / kRows : 0;
    return {(first_row / kRows + l) * kBands, tiles * kBands};
  }
};

// Combines the partials along the given axes, and along the rows those that `Rows` names. Only the
// threads of slice 0 get the result, which the Reader takes from the combined state.
template <class Reducer, bool kOverL, bool kOverRows, bool kOverColumns, class Reader = Reducer,
          class Rows = AllRows>
struct Finish : Op {
  struct WithRows : Partials<Reducer>, Rows {};
  using Arguments = std::conditional_t<std::is_empty_v<Rows>, Partials<Reducer>, WithRows>;

  CUTLASS_DEVICE static auto visit(Arguments const& partials, State<PointTiling>&,
                                   Site const& site) {
    // A finisher leaves each thread's own point in these, since only slice 0 may store.
    int const row = site.row_band, column = site.column_band;
    int64_t const columns = kOverColumns ? partials.extents[2] : 1;
    Span const own = Rows::span(partials, site.l, row);
    int64_t const rows = kOverRows ? own.count : 1;
    int64_t const count = (kOverL ? partials.extents[0] : 1) * rows * columns;

    auto const partial = [&](int64_t i) {
      int64_t const outer = !kOverColumns ? i : kOverL || kOverRows ? i / columns : 0;
      int64_t const batch = !kOverRows ? outer : kOverL ? outer / rows : 0;
      return partials.at(kOverL ? int(batch) : site.l,
                         kOverRows ? own.first + int(outer - batch * rows) : row,
                         kOverColumns ? int(i - outer * columns) : column);
    };

    auto state = empty_state<Reducer>();
    int64_t i = threadIdx.y;
    // The time goes into waiting for loads, so several are under way at once.
    constexpr int kAtOnce = kOverL + kOverRows + kOverColumns > 1 ? 2 : 8;
    CUTLASS_PRAGMA_NO_UNROLL
    for (; i + blockDim.y < count; i += kAtOnce * blockDim.y) {
      typename Reducer::State loaded[kAtOnce];
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kAtOnce; ++j) loaded[j] = partial(least(i + j * blockDim.y, count - 1));
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        if (i + j * blockDim.y < count) state = Reducer::combine(state, loaded[j]);
      }
    }
    if (i < count) state = Reducer::combine(state, partial(i));

    // The slices within each warp, and then the warps.
    constexpr int kWarps = kFinishThreads / 32;
    __shared__ typename Reducer::State states[kWarps][32];
    int const thread = threadIdx.y * blockDim.x + threadIdx.x;
    state = detail::across_lanes<Reducer>(state, ~(blockDim.x - 1));
    __syncthreads();  // An earlier step may still be reading.
    states[thread / 32][thread % 32] = state;
    __syncthreads();
    CUTLASS_PRAGMA_UNROLL
    for (int warp = 1; warp < kWarps; ++warp) {
      state = Reducer::combine(state, states[warp][thread % 32]);
    }
    Fragment<decltype(Reader::finish(state)), PointTiling> result;
    result[0] = Reader::finish(state);
    return result;
  }
};

// The sizes of the axes over which a finisher runs, and 1 for the others.
struct Domain {
  int64_t l, m, n;
  int row_step = 1;  // It visits only every so many rows, and m counts those.

  CUTLASS_HOST_DEVICE int64_t points() const { return l * m * n; }
};

template <class Finisher>
__global__ __launch_bounds__(kFinishThreads) void finish_kernel(
    __grid_constant__ typename Finisher::Arguments const args, Domain const domain) {
  // The next kernel may get ready already: it touches no memory before this one ends.
  admit_next_kernel();
  Finisher::run(args, domain);
}

// Runs steps whose nodes are ops, once for each point of a domain.
template <class... Steps>
struct Finisher {
  using Arguments = Tuple<typename Steps::Node::Arguments...>;

  static Status launch(Arguments const& args, Domain domain, cudaStream_t stream) {
    if (domain.points() == 0) return kSuccess;
    // With the GEMM's split between shared memory and L1, a multiprocessor need not switch.
    static PerDevice carveout;
    int percent = 0;
    EVT_TRY(carveout.get(percent, [](int, int& chosen) {
      chosen = cudaSharedmemCarveoutMaxShared;
      return check(cudaFuncSetAttribute(finish_kernel<Finisher>,
                                        cudaFuncAttributePreferredSharedMemoryCarveout, chosen));
    }));
    // Few points get more slices each, since the time goes into waiting for one load after another.
    bool const is_small = domain.points() <= 64;
    unsigned width = 1;
    while (width < 32 && (is_small ? 32 : 128) * width < domain.points()) width *= 2;
    Grid const grid{unsigned(ceil_div(domain.points(), width)), {width, kFinishThreads / width}};
    if (is_small) return launch_kernel(finish_kernel<Finisher>, grid, stream, args, domain);
    // Launched early, so many blocks would crowd onto the first multiprocessors to be free.
    LaunchConfig const config(grid, stream);
    return check(cudaLaunchKernelEx(&config, finish_kernel<Finisher>, args, domain));
  }

  CUTLASS_DEVICE static void run(Arguments const& args, Domain const& domain) {
    int64_t const wanted = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    int64_t const point = wanted < domain.points() ? wanted : 0;
    int const l = int(point / (domain.m * domain.n));
    int const row = int(point / domain.n % domain.m) * domain.row_step;
    int const column = int(point % domain.n);
    // The other threads only help `Finish`. A row past the end keeps them from memory.
    bool const is_owner = point == wanted && threadIdx.y == 0;
    Site const site{l, is_owner ? row : kNowhere, column, 0, 0, true, true, row, column};

    await_earlier_kernels();
    run_steps<Steps...>([&](auto step, auto const&... inputs) {
      using Node = typename decltype(step)::Node;
      typename Node::template State<PointTiling> state;
      return Node::visit(evt::get<decltype(step)::kIndex>(args), state, site, inputs...);
    });
  }
};

}  // namespace evt
