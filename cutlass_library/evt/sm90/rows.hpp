// Loads and stores of tiles that are no TMA boxes, such as gathered, scattered or unaligned ones, but
// in which each row of a subtile is one stretch of memory. The View, as in ops/direct.hpp, is then
// asked once for each row.
//
// `kWidth` columns share each element, elements lie `kStep` apart, and `kVector` of them are aligned.
#pragma once

#include "box_layout.hpp"
#include "visitor.hpp"

namespace evt::sm90 {

template <class Element, class View, int kWidth, int kStep>
struct ByRows {
  struct alignas(16) Stretch {
    Bits<Element>* start;
    int count;  // Of its elements that lie in both the tensor and the product.
  };

  Tensor<Element, View> tensor;
  int64_t length;  // Of the tensor's unit axis.

  // From a point to the end of its subtile's row.
  template <class... Lookups>
  CUTLASS_DEVICE Stretch from(int l, int m, int n, Lookups... lookups) const {
    auto const place = View::at(tensor.sizes, l, m, n, lookups...);
    int const in_tensor =
        int(least<int64_t>(length - place.coordinates[View::kUnitAxis], 1 << 30) + kStep - 1) / kStep;
    int const in_product = (tensor.sizes.columns - n + kWidth - 1) / kWidth;
    bool const is_inside = place.is_inside && tensor.sizes.has(m, n);
    return {tensor.address_of(place), is_inside ? least(in_tensor, in_product) : 0};
  }
};

// Each thread reads its own runs. L1 fetches whole sectors, and keeps the rows of a table.
template <class Element, class View, int kVector, int kWidth, int kStep>
struct RowLoad : Op {
  using Arguments = ByRows<Element const, View, kWidth, kStep>;

  template <class Tiling, class... Lookups>
  CUTLASS_DEVICE static auto visit(Arguments const& rows, State<Tiling>&, Site const& site,
                                   Lookups const&... lookups) {
    constexpr int kCopies = least(kWidth, Tiling::kRun);
    constexpr int kLength = least(kVector, Tiling::kRun / kCopies);
    Fragment<Wide<Element>, Tiling> output;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Tiling::kRows; ++r) {
      auto const [start, count] = rows.from(site.l, site.row + Tiling::row_offset(r), site.column,
                                            widen(lookups, Tiling::index(r, 0))...);
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < Tiling::kColumns; c += kLength * kCopies) {
        int const at = Tiling::column_offset(c) / kWidth;
        Run<Element, kLength> run{};
        if (at < count) run = *reinterpret_cast<Run<Element, kLength> const*>(start + at * kStep);
        put_run<kCopies, Tiling>(output, r, c, run);
      }
    }
    return output;
  }
};

// Where the four lanes of a quad take turns on a row with one word each, they trade words until each
// has a run of them. That takes no buffer and no barrier, but rows that are aligned to 16 bytes.
template <class Element, class View, int kWidth>
struct TradingStore : Op {
  using Arguments = ByRows<Element, View, kWidth, /*kStep=*/1>;

  template <class Tiling, class Input, class... Lookups>
  CUTLASS_DEVICE static Input visit(Arguments const& rows, State<Tiling>&, Site const& site,
                                    Input const& input, Lookups const&... lookups) {
    constexpr int kWords = least(Tiling::kColumns / Tiling::kRun, 4);  // In a run.
    unsigned const lane = threadIdx.x % 4;
    int const n = site.column - lane * Tiling::kRun;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Tiling::kRows; ++r) {
      int const m = site.row + Tiling::row_offset(r);
      auto [start, count] = rows.from(site.l, m, n, widen(lookups, Tiling::index(r, 0))...);
      if (!rows.tensor.sizes.owns(site, m, n)) count = 0;
      if (!__any_sync(0xffffffff, count > 0)) continue;
      CUTLASS_PRAGMA_UNROLL
      for (int first = 0; first < Tiling::kColumns / Tiling::kRun; first += kWords) {
        Run<uint32_t, kWords> run;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kWords; ++i) {
          int const c = (first + i) * Tiling::kRun;
          run.words[i] = evt::detail::bit_cast<uint32_t>(
              take_run<Element, kPerWord, Tiling, kWidth>(input, r, c));
        }
        transpose(run.words, lane);
        int const at = ((first + lane % kWords) * 4 + lane / kWords * kWords) * kPerWord;
        write(start + at, run, count - at);
      }
    }
    return input;
  }

 private:
  static constexpr int kPerWord = 4 / kSizeOf<Element>;

  // Among as many neighbouring lanes as each has words.
  template <int kWords>
  CUTLASS_DEVICE static void transpose(uint32_t (&words)[kWords], unsigned lane) {
    CUTLASS_PRAGMA_UNROLL
    for (int bit = 1; bit < kWords; bit *= 2) {
      CUTLASS_PRAGMA_UNROLL
      for (int low = 0; low < kWords; ++low) {
        if (low & bit) continue;
        bool const is_upper = lane & bit;
        uint32_t const got = __shfl_xor_sync(0xffffffff, is_upper ? words[low] : words[low | bit], bit);
        words[low] = is_upper ? got : words[low];
        words[low | bit] = is_upper ? words[low | bit] : got;
      }
    }
  }

  // At most `count` elements.
  template <int kWords>
  CUTLASS_DEVICE static void write(Bits<Element>* to, Run<uint32_t, kWords> run, int count) {
    // After a plain assignment, the compiler may store word by word.
    using Whole = std::conditional_t<kWords == 4, uint4, uint2>;
    if (count >= kWords * kPerWord) {
      return __stwb(reinterpret_cast<Whole*>(to), evt::detail::bit_cast<Whole>(run));
    }
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      to[i] = evt::detail::bit_cast<Bits<Element>>(run.words[0]);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kWords; ++j) {
        run.words[j] = __funnelshift_rc(run.words[j], run.words[(j + 1) % kWords], 32 / kPerWord);
      }
    }
  }
};

// A subtile goes to shared memory, with each row's address. Then neighbouring lanes write
// neighbouring runs of a row.
template <class Tiling, class Element, class View, int kVector, int kWidth, int kStep>
struct BufferedStore : NodeBase<ByRows<Element, View, kWidth, kStep>> {
  using Params = ByRows<Element, View, kWidth, kStep>;
  using Stretch = typename Params::Stretch;
  using Layout = BoxLayout<Tiling, Element, /*kIsColumnMajor=*/false, kWidth>;
  static constexpr int kThreads =
      Tiling::kSubtileRows * Tiling::kSubtileColumns / (Tiling::kRows * Tiling::kColumns);

  struct SharedStorage : Layout::template Buffers<Tiling::kStoreStages> {
    Stretch rows[Tiling::kStoreStages][Tiling::kSubtileRows];
  };

  Params const* params;
  SharedStorage* buffers;

  CUTLASS_HOST_DEVICE BufferedStore() {}
  CUTLASS_HOST_DEVICE BufferedStore(Params const& params, SharedStorage const& buffers)
      : params(&params), buffers(const_cast<SharedStorage*>(&buffers)) {}

  struct Consumer : ConsumerCallbacks {
    Params const* params;
    SharedStorage* buffers;
    Site tile;
    int thread;
    typename Layout::Values values;
    Stretch own[Tiling::kRows];

    template <class Accumulators, class Input, class... Lookups>
    CUTLASS_DEVICE Input visit(Accumulators const&, int, int epi_m, int epi_n, Input const& input,
                               Lookups const&... lookups) {
      // Other threads may still read the buffer.
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Input::kElements; ++i) values[i] = widen(input, i);
      Site const site = Tiling::subtile_site(tile, epi_m, epi_n);
      CUTLASS_PRAGMA_UNROLL
      for (int r = 0; r < Tiling::kRows; ++r) {
        int const m = site.row + Tiling::first_row(thread) + Tiling::row_offset(r);
        own[r] = params->from(site.l, m, site.column, widen(lookups, Tiling::index(r, 0))...);
        if (!params->tensor.sizes.owns(site, m, site.column)) own[r].count = 0;
      }
      return input;
    }

    CUTLASS_DEVICE void postreduce(int, int, unsigned iteration, bool issue) {
      if (!issue) return;
      unsigned const stage = iteration % Tiling::kStoreStages;
      Layout::write(buffers->stages[stage], thread, values);
      if (Tiling::first_column(thread) != 0) return;
      CUTLASS_PRAGMA_UNROLL
      for (int r = 0; r < Tiling::kRows; ++r) {
        buffers->rows[stage][Tiling::first_row(thread) + Tiling::row_offset(r)] = own[r];
      }
    }

    // A host has all threads call this, after a barrier.
    CUTLASS_DEVICE void tma_store(int, int, unsigned iteration, bool) {
      constexpr unsigned kRuns = Layout::kLength / kVector;
      unsigned const stage = iteration % Tiling::kStoreStages;
      // Few at a time, since the sums still take most registers.
#pragma unroll 4
      for (unsigned i = thread; i < Tiling::kSubtileRows * kRuns; i += kThreads) {
        int const row = i / kRuns, at = i % kRuns * kVector;
        auto const [start, count] = buffers->rows[stage][row];
        auto const* const from =
            reinterpret_cast<Bits<Element> const*>(buffers->stages[stage] + Layout::offset_of(row, at));
        if (at + kVector <= count) {
          using Whole = Run<Element, kVector>;
          *reinterpret_cast<Whole*>(start + at * kStep) = *reinterpret_cast<Whole const*>(from);
        } else if (kVector > 1) {
          CUTLASS_PRAGMA_NO_UNROLL
          for (int j = 0; at + j < count; ++j) start[at + j] = from[j];
        }
      }
    }
  };

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    return Consumer{{}, params, buffers, Tiling::tile_site(args), args.thread_idx, {}, {}};
  }
};

// evt/backend/sm90/nodes.py knows which it is, for the budget of shared memory.
template <class Tiling, class Element, class View, int kVector, int kWidth, int kStep>
using RowStore = std::conditional_t<
    Tiling::kRowLanes == 3 && Tiling::kRun * kSizeOf<Element> == 4 * kWidth &&
        kVector * kSizeOf<Element> == 16,
    Node<Tiling, TradingStore<Element, View, kWidth>>,
    BufferedStore<Tiling, Element, View, kVector, kWidth, kStep>>;

}  // namespace evt::sm90
