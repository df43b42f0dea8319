// Loads and stores in which each thread works out and checks its own addresses. CUTLASS's nodes
// take only plain, aligned matrices.
//
// They take any View: a generated struct with `kRank`, `kUnitAxis` (-1 for none), `kIsOptional`,
// `Sizes`, and `at(sizes, l, m, n, lookups...)`, which gives the Place of a point of the product.
#pragma once

#include "../core/fragment.hpp"

namespace evt {

template <int kRank>
struct Place {
  int64_t coordinates[kRank];
  bool is_inside;
};

template <class Element, class View>
struct Tensor {
  Element* data;
  int64_t strides[View::kRank];
  typename View::Sizes sizes;

  CUTLASS_DEVICE Bits<Element>* address_of(Place<View::kRank> const& place) const {
    int64_t offset = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int axis = 0; axis < View::kRank; ++axis) {
      offset += place.coordinates[axis] * (axis == View::kUnitAxis ? 1 : strides[axis]);
    }
    return (Bits<Element>*)data + offset;
  }

  template <int kLength>
  CUTLASS_DEVICE auto& run_at(Place<View::kRank> const& place) const {
    return *reinterpret_cast<Run<std::remove_const_t<Element>, kLength>*>(address_of(place));
  }
};

// The run of a fragment that starts at its element (r, c), from every `kWidth`-th column.
template <class Element, int kLength, class Tiling, int kWidth = 1, class Input>
CUTLASS_DEVICE Run<Element, kLength> take_run(Input const& input, int r, int c) {
  return Run<Element, kLength>::of(
      [&](int i) { return widen(input, Tiling::index(r, c + i * kWidth)); });
}

// Puts a run into a fragment at its element (r, c), with each value in `kWidth` columns.
template <int kWidth, class Tiling, class Output, class Element, int kLength>
CUTLASS_DEVICE void put_run(Output& output, int r, int c, Run<Element, kLength> const& run) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kLength * kWidth; ++i) output[Tiling::index(r, c + i)] = run[i / kWidth];
}

// Reads zero out of bounds. `kVector` neighbouring columns are one aligned run in memory, or
// `kWidth` of them are the same element.
template <class Element, class View, int kVector = 1, int kWidth = 1>
struct Load : Op {
  struct Arguments {
    Tensor<Element const, View> tensor;
    Wide<Element> absent;  // What a null tensor reads as.
  };

  template <class Tiling, class... Lookups>
  CUTLASS_DEVICE static auto visit(Arguments const& args, State<Tiling>&, Site const& site,
                                   Lookups const&... lookups) {
    constexpr int kLength = least(kVector, Tiling::kRun);
    constexpr bool kIsOneForRow = kWidth > Tiling::column_offset(Tiling::kColumns - 1);
    constexpr int kCopies = kIsOneForRow ? Tiling::kColumns : least(kWidth, Tiling::kRun);
    auto const& tensor = args.tensor;
    Fragment<Wide<Element>, Tiling> output;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Tiling::kRows; ++r) {
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < Tiling::kColumns; c += kLength * kCopies) {
        int const m = site.row + Tiling::row_offset(r), n = site.column + Tiling::column_offset(c);
        auto const place =
            View::at(tensor.sizes, site.l, m, n, widen(lookups, Tiling::index(r, c))...);
        bool const is_inside = place.is_inside && tensor.sizes.has(m, n);
        Run<Element, kLength> run{};
        if (is_inside && View::kIsOptional && tensor.data == nullptr) {
          run = run.of([&](int) { return args.absent; });
        } else if (is_inside) {
          run = tensor.template run_at<kLength>(place);
        }
        put_run<kCopies, Tiling>(output, r, c, run);
      }
    }
    return output;
  }
};

// Skips what is out of bounds. Of `kWidth` columns that hold the same element, the first writes.
template <class Element, class View, int kVector = 1, int kWidth = 1>
struct Store : Op {
  using Arguments = Tensor<Element, View>;

  template <class Tiling, class Input, class... Lookups>
  CUTLASS_DEVICE static Input visit(Arguments const& tensor, State<Tiling>&, Site const& site,
                                    Input const& input, Lookups const&... lookups) {
    constexpr int kLength = least(kVector, Tiling::kRun);
    constexpr int kCopies = least(kWidth, Tiling::kRun);
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Tiling::kRows; ++r) {
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < Tiling::kColumns; c += kLength * kCopies) {
        int const m = site.row + Tiling::row_offset(r), n = site.column + Tiling::column_offset(c);
        auto const place =
            View::at(tensor.sizes, site.l, m, n, widen(lookups, Tiling::index(r, c))...);
        if (place.is_inside && tensor.sizes.owns(site, m, n) && n % kWidth == 0) {
          tensor.template run_at<kLength>(place) = take_run<Element, kLength, Tiling>(input, r, c);
        }
      }
    }
    return input;
  }
};

}  // namespace evt
