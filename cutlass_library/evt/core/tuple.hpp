// A tuple for host and device, in which an empty member takes no room.
#pragma once

#include <cutlass/cutlass.h>

#include <type_traits>
#include <utility>

namespace evt {

template <int... kIndices>
using Indices = std::integer_sequence<int, kIndices...>;

template <int kCount>
using IndicesBelow = std::make_integer_sequence<int, kCount>;

namespace detail {

// Two empty objects of one type cannot share an address, so `Owner` sets each tuple's slots apart.
template <class Owner, int kIndex, class T, bool kIsEmpty = std::is_empty_v<T>>
struct Slot {
  T value;
};

template <class Owner, int kIndex, class T>
struct Slot<Owner, kIndex, T, true> {
  Slot() = default;
  CUTLASS_HOST_DEVICE Slot(T const&) {}
};

template <class Order, class... Ts>
struct Slots;

template <int... kIndices, class... Ts>
struct Slots<Indices<kIndices...>, Ts...> : Slot<void(Ts...), kIndices, Ts>... {
  Slots() = default;
  CUTLASS_HOST_DEVICE Slots(Ts const&... values) : Slot<void(Ts...), kIndices, Ts>{values}... {}
};

}  // namespace detail

template <class... Ts>
using Tuple = detail::Slots<IndicesBelow<sizeof...(Ts)>, Ts...>;

template <int kIndex, class Owner, class T>
CUTLASS_HOST_DEVICE T& get(detail::Slot<Owner, kIndex, T, false>& slot) {
  return slot.value;
}

template <int kIndex, class Owner, class T>
CUTLASS_HOST_DEVICE T const& get(detail::Slot<Owner, kIndex, T, false> const& slot) {
  return slot.value;
}

template <int kIndex, class Owner, class T>
CUTLASS_HOST_DEVICE T get(detail::Slot<Owner, kIndex, T, true> const&) {
  return {};
}

}  // namespace evt
