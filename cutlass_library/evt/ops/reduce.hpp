// Reductions inside a tile. They use neither atomics nor shared memory: a warp combines what it
// holds by shuffles, and every sum has one fixed order. CUTLASS's reductions use atomics, or need
// their workspace cleared before each launch.
#pragma once

#include "../core/launch.hpp"
#include "reducers.hpp"

namespace evt {

// How many partial results a column has, and a row. Each group may need one more tile.
template <class Tiling>
int64_t row_bands(int64_t m, int64_t groups = 0) {
  return (ceil_div(m, Tiling::kTileRows) + groups) * Tiling::kRowBands;
}
template <class Tiling>
int64_t column_bands(int64_t n) {
  return ceil_div(n, Tiling::kTileColumns) * Tiling::kColumnBands;
}

// Over blocks of `kBlock` rows, a tile can reduce its rows only if they lie in one block. Otherwise
// each row is a partial result.
template <class Tiling, int kBlock>
constexpr bool kIsWholeTiles = kBlock % Tiling::kTileRows == 0;

template <class Tiling, int kBlock>
constexpr int64_t partial_rows(int64_t m) {
  return kIsWholeTiles<Tiling, kBlock> ? m / Tiling::kTileRows * Tiling::kRowBands : m;
}

// Partial results in the workspace, over (l, rows, columns).
template <class Reducer>
struct Partials {
  using State = typename Reducer::State;

  State* data;
  int extents[3];
  int64_t strides[3];

  // The longer axis is the contiguous one. Of rows that are in groups, one group's share counts.
  static Partials carve(Arena& arena, int64_t l, int64_t rows, int64_t columns,
                        int64_t groups = 1) {
    auto* const data = static_cast<State*>(arena.take(l * rows * columns * sizeof(State)));
    bool const by_rows = rows > columns * groups;
    return {data,
            {int(l), int(rows), int(columns)},
            {l > 1 ? rows * columns : 0, rows > 1 ? (by_rows ? 1 : columns) : 0,
             columns > 1 ? (by_rows ? rows : 1) : 0}};
  }

  CUTLASS_DEVICE State& at(int l, int row, int column) const {
    return data[l * strides[0] + row * strides[1] + column * strides[2]];
  }
};

namespace detail {

// Combines the states of the lanes whose numbers differ only in the bits of `lanes`.
template <class Reducer>
CUTLASS_DEVICE typename Reducer::State across_lanes(typename Reducer::State state, int lanes) {
  CUTLASS_PRAGMA_UNROLL
  for (int bit = 1; bit < 32; bit *= 2) {
    if (!(lanes & bit)) continue;
    uint32_t words[sizeof(state) / 4];
    memcpy(words, &state, sizeof(state));
    CUTLASS_PRAGMA_UNROLL
    for (uint32_t& word : words) word = __shfl_xor_sync(0xffffffff, word, bit);
    typename Reducer::State other;
    memcpy(&other, words, sizeof(state));
    state = Reducer::combine(state, other);
  }
  return state;
}

// The state of those of the elements `index(0)` to `index(kCount - 1)` that count.
template <class Reducer, int kCount, class Index, class Counts, class Input, class... Positions>
CUTLASS_DEVICE typename Reducer::State in_thread(Index index, Counts counts, Input const& input,
                                                 Positions const&... input_positions) {
  typename Reducer::Value values[kCount];
  int32_t positions[kCount];
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    values[i] = counts(i) ? widen(input, index(i)) : Reducer::neutral();
    positions[i] = counts(i) ? (0 + ... + input_positions[index(i)]) : kNowhere;
  }
  return Reducer::start(values, positions);
}

}  // namespace detail

// Gives each of `kWidth` neighbouring columns their reduction. If `kEnd` is not 0, the product
// has only that many columns, which are one group, and those past them take no part.
template <class Reducer, int kWidth, int kEnd = 0>
struct ReduceGroup : Op {
  template <class Tiling, class Input, class... Positions>
  CUTLASS_DEVICE static auto visit(Arguments const&, State<Tiling>&, Site const& site,
                                   Input const& input, Positions const&... positions) {
    constexpr int kRuns = kWidth > Tiling::kRun ? kWidth / Tiling::kRun : 1;
    constexpr int kLanes = least(kRuns, Tiling::kRowLanes + 1);
    constexpr int kOwn = kWidth / kLanes;
    static_assert(Tiling::kColumns % kOwn == 0, "a group must lie in one subtile");
    static_assert(!(Tiling::kRowLanes & (Tiling::kRowLanes + 1)), "a row needs neighbouring lanes");

    Fragment<decltype(Reducer::finish({})), Tiling> output;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Tiling::kRows; ++r) {
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < Tiling::kColumns; c += kOwn) {
        auto const index = [&](int i) { return Tiling::index(r, c + i); };
        auto const counts = [&](int i) {
          // Only near the edge does that depend on the lane. What lies past it is never computed.
          int const offset = Tiling::column_offset(c + i);
          if (kEnd == 0 || offset + kLanes * Tiling::kRun <= kEnd) return true;
          return offset < kEnd && site.column + offset < kEnd;
        };
        auto const own = detail::in_thread<Reducer, kOwn>(index, counts, input, positions...);
        auto const result = Reducer::finish(detail::across_lanes<Reducer>(own, kLanes - 1));
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kOwn; ++i) output[index(i)] = result;
      }
    }
    return output;
  }
};

// Reduces what a warp sees of a tile, and leaves that in the workspace for `Finish`. The rows of
// the partials are bands if `kOverRows`, and so are their columns if `kOverColumns`. In a grouped
// product, only the rows of the tile's own group take part.
template <class Reducer, class Sizes, bool kOverRows, bool kOverColumns>
struct Partial : Op {
  struct Arguments {
    Partials<Reducer> partials;
    Sizes sizes;
  };

  template <class Tiling>
  struct State {
    static constexpr int kRows = kOverRows ? 1 : Tiling::kRowSlots * Tiling::kRows;
    static constexpr int kColumns = kOverColumns ? 1 : Tiling::kColumnSlots * Tiling::kColumns;
    // Indexed by whichever axis is kept.
    typename Reducer::State running[kOverColumns ? kRows : kColumns];

    CUTLASS_DEVICE State() {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < (kOverColumns ? kRows : kColumns); ++i)
        running[i] = empty_state<Reducer>();
    }
  };

  template <class Tiling, class Input, class... Positions>
  CUTLASS_DEVICE static Input visit(Arguments const& args, State<Tiling>& state, Site const& site,
                                    Input const& input, Positions const&... positions) {
    if constexpr (kOverColumns) {
      along_rows(args, state, site, input, positions...);
    } else if constexpr (kOverRows) {
      along_columns(args, state, site, input, positions...);
    } else {
      one_by_one<Tiling>(args, site, input, positions...);
    }
    return input;
  }

 private:
  template <class Tiling, class... Inputs>
  CUTLASS_DEVICE static void along_rows(Arguments const& args, State<Tiling>& state,
                                        Site const& site, Inputs const&... inputs) {
    int const lane = threadIdx.x % 32, columns_left = args.sizes.columns - site.column;
    bool const has_band = site.column_band < args.partials.extents[2];
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Tiling::kRows; ++r) {
      int const row = site.row + Tiling::row_offset(r);
      auto const own = detail::in_thread<Reducer, Tiling::kColumns>(
          [&](int c) { return Tiling::index(r, c); },
          [&](int c) { return Tiling::column_offset(c) < columns_left; }, inputs...);
      auto& running = state.running[kOverRows ? 0 : site.row_slot * Tiling::kRows + r];
      if (!kOverRows || (row < args.sizes.end_row(site) && !args.sizes.is_above(site, row))) {
        running = Reducer::combine(running, own);
      }
      if (!kOverRows && site.ends_rows) {
        auto const total = flush(running, Tiling::kRowLanes);
        if (!(lane & Tiling::kRowLanes) && has_band && args.sizes.owns(site, row, 0)) {
          args.partials.at(site.l, row, site.column_band) = total;
        }
      }
    }
    if (kOverRows && site.ends_rows && site.ends_columns) {
      auto const total = flush(state.running[0], 31);
      if (lane == 0 && has_band && site.row_band < args.partials.extents[1]) {
        args.partials.at(site.l, site.row_band, site.column_band) = total;
      }
    }
  }

  template <class Tiling, class... Inputs>
  CUTLASS_DEVICE static void along_columns(Arguments const& args, State<Tiling>& state,
                                           Site const& site, Inputs const&... inputs) {
    int const lane = threadIdx.x % 32, rows_left = args.sizes.end_row(site) - site.row;
    auto const counts = [&](int r) {
      int const offset = Tiling::row_offset(r);
      return offset < rows_left && !args.sizes.is_above(site, site.row + offset);
    };
    auto* const running = state.running + site.column_slot * Tiling::kColumns;
    CUTLASS_PRAGMA_UNROLL
    for (int c = 0; c < Tiling::kColumns; ++c) {
      auto const own = detail::in_thread<Reducer, Tiling::kRows>(
          [&](int r) { return Tiling::index(r, c); }, counts, inputs...);
      running[c] = Reducer::combine(running[c], own);
    }
    if (!site.ends_columns) return;
    bool const is_writer = !(lane & ~Tiling::kRowLanes) && site.row_band < args.partials.extents[1];
    CUTLASS_PRAGMA_UNROLL
    for (int c = 0; c < Tiling::kColumns; ++c) {
      int const column = site.column + Tiling::column_offset(c);
      auto const total = flush(running[c], ~Tiling::kRowLanes);
      if (is_writer && column < args.sizes.columns)
        args.partials.at(site.l, site.row_band, column) = total;
    }
  }

  // The tile reduces no axis, so each element is a partial result.
  template <class Tiling, class... Inputs>
  CUTLASS_DEVICE static void one_by_one(Arguments const& args, Site const& site,
                                        Inputs const&... inputs) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Tiling::kRows * Tiling::kColumns; ++i) {
      int const r = i / Tiling::kColumns, c = i % Tiling::kColumns;
      int const row = site.row + Tiling::row_offset(r),
                column = site.column + Tiling::column_offset(c);
      if (!args.sizes.owns(site, row, column)) continue;
      args.partials.at(site.l, row, column) = detail::in_thread<Reducer, 1>(
          [&](int) { return Tiling::index(r, c); }, [](int) { return true; }, inputs...);
    }
  }

  CUTLASS_DEVICE static auto flush(typename Reducer::State& running, int lanes) {
    auto const total = detail::across_lanes<Reducer>(running, lanes);
    running = empty_state<Reducer>();
    return total;
  }
};

}  // namespace evt
