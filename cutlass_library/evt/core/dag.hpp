// Steps joined by edges: how a value reaches several users. Unlike CUTLASS's topological visitors,
// which convert every shared value to one type, each step keeps its own.
#pragma once

#include "../ops/compute.hpp"

namespace evt {

namespace detail {

template <int kIndex, class First, class... Rest>
CUTLASS_DEVICE auto const& nth(First const& first, Rest const&... rest) {
  if constexpr (kIndex == 0) {
    return first;
  } else {
    return nth<kIndex - 1>(rest...);
  }
}

template <class Outputs, class Tiling, class T>
CUTLASS_DEVICE auto member(Each<Outputs, Tiling> const& outputs, T Outputs::* which) {
  return make_fragment<Tiling>([&](int i) { return outputs.at[i].*which; });
}

}  // namespace detail

// The value of an earlier step, or one member of it where that step has several outputs.
template <int kStep, auto kMember = nullptr>
struct From {
  template <class... Values>
  CUTLASS_DEVICE static auto select(Values const&... earlier) {
    if constexpr (std::is_null_pointer_v<decltype(kMember)>) {
      return detail::nth<kStep>(earlier...);
    } else {
      return detail::member(detail::nth<kStep>(earlier...), kMember);
    }
  }
};

template <int kIndex_, class Node_>
struct StepAt {
  static constexpr int kIndex = kIndex_;
  using Node = Node_;
};

template <class Node_, class... Edges>
struct Step {
  using Node = Node_;

  template <class Visit, class... Values>
  CUTLASS_DEVICE static auto run(Visit const& visit, Values const&... earlier) {
    return visit(StepAt<sizeof...(Values), Node>{}, Edges::select(earlier...)...);
  }
};

// Calls `visit(StepAt{}, inputs...)` for each step in turn, and returns what the last one gave.
template <class First, class... Rest, class Visit, class... Values>
CUTLASS_DEVICE auto run_steps(Visit const& visit, Values const&... earlier) {
  auto const value = First::run(visit, earlier...);
  if constexpr (sizeof...(Rest) == 0) {
    return value;
  } else {
    return run_steps<Rest...>(visit, earlier..., value);
  }
}

}  // namespace evt
