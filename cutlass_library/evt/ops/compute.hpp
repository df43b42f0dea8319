// The ops that touch no memory.
#pragma once

#include "../core/fragment.hpp"

namespace evt {

// The outputs of a functor that has several, for each element of a fragment.
template <class Outputs, class Tiling>
struct Each {
  Outputs at[Tiling::kRows * Tiling::kColumns];
};

// Applies a scalar functor. CUTLASS's compute nodes convert all inputs to one type and have one
// output; this keeps integers exact beside floats, and lets a functor return a struct.
template <class Functor>
struct Compute : Op {
  template <class Tiling, class... Inputs>
  CUTLASS_DEVICE static auto visit(Arguments const&, State<Tiling>&, Site const&,
                                   Inputs const&... inputs) {
    using Output = decltype(Functor{}(widen(inputs, 0)...));
    if constexpr (std::is_class_v<Output>) {
      Each<Output, Tiling> outputs;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Tiling::kRows * Tiling::kColumns; ++i) {
        outputs.at[i] = Functor{}(widen(inputs, i)...);
      }
      return outputs;
    } else {
      return make_fragment<Tiling>([&](int i) { return Functor{}(widen(inputs, i)...); });
    }
  }
};

// Gives its input in the form in which the root of a tree has to return D.
template <class Element>
struct Convert : Op {
  template <class Tiling, class Input>
  CUTLASS_DEVICE static auto visit(Arguments const&, State<Tiling>&, Site const&,
                                   Input const& input) {
    return Tiling::template as_d<Element>(input);
  }
};

template <class Element>
struct Zeros : Op {
  template <class Tiling>
  CUTLASS_DEVICE static auto visit(Arguments const&, State<Tiling>&, Site const&) {
    return Fragment<Element, Tiling>{};
  }
};

// The same number everywhere.
template <class T>
struct Value : Op {
  struct Arguments {
    T value;
  };

  template <class Tiling>
  CUTLASS_DEVICE static auto visit(Arguments const& args, State<Tiling>&, Site const&) {
    return make_fragment<Tiling>([&](int) { return args.value; });
  }
};

// Each element's own 'l', 'm' or 'n'.
template <char kAxis>
struct Coordinate : Op {
  template <class Tiling>
  CUTLASS_DEVICE static auto visit(Arguments const&, State<Tiling>&, Site const& site) {
    // So what only the first few columns need is not computed for the others.
    __builtin_assume(site.column >= 0);
    Fragment<int32_t, Tiling> coordinates;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Tiling::kRows; ++r) {
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < Tiling::kColumns; ++c) {
        coordinates[Tiling::index(r, c)] = kAxis == 'l'   ? site.l
                                           : kAxis == 'm' ? site.row + Tiling::row_offset(r)
                                                          : site.column + Tiling::column_offset(c);
      }
    }
    return coordinates;
  }
};

// The two ops on pairs of columns rely on elements 2j and 2j + 1 of a fragment being such a pair.
// A half-width value is held by both columns of its pair. The copy costs nothing: it is either the
// same register, or dead code.

// The even (0) or the odd (1) column of each pair.
template <int kParity>
struct Pick : Op {
  template <class Tiling, class Input>
  CUTLASS_DEVICE static auto visit(Arguments const&, State<Tiling>&, Site const&,
                                   Input const& input) {
    static_assert(Tiling::kRun % 2 == 0, "a thread must hold both columns of a pair");
    return make_fragment<Tiling>([&](int i) { return widen(input, i / 2 * 2 + kParity); });
  }
};

// The first input in even columns, and the second in odd ones.
struct Interleave : Op {
  template <class Tiling, class Even, class Odd>
  CUTLASS_DEVICE static auto visit(Arguments const&, State<Tiling>&, Site const&, Even const& even,
                                   Odd const& odd) {
    static_assert(Tiling::kRun % 2 == 0, "a thread must hold both columns of a pair");
    return make_fragment<Tiling>([&](int i) { return i % 2 ? widen(odd, i - 1) : widen(even, i); });
  }
};

}  // namespace evt
