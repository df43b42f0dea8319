// What a reduction computes. A reducer has:
//
//   Value, State            an element, and a partial result
//   neutral()               the element that changes nothing
//   start(values, positions)     the state of a few elements
//   combine(a, b)           which must give the same bits as combine(b, a)
//   finish(state)
#pragma once

#include <limits>
#include <type_traits>

#include "../core/fragment.hpp"

namespace evt {

// The position of an element that takes no part.
constexpr int32_t kNowhere = 0x7fffffff;

namespace detail {

template <class T>
constexpr T kHighest = std::is_integral_v<T> ? std::numeric_limits<T>::max()
                                             : std::numeric_limits<T>::infinity();
template <class T>
constexpr T kLowest = std::is_integral_v<T> ? std::numeric_limits<T>::min() : -kHighest<T>;

// Integers wrap, as they do in NumPy.
template <class T>
using Wrapping =
    typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::decay<T>>::type;

// A reducer whose state is one more element.
template <class Derived, class T>
struct Fold {
  using Value = T;
  using State = T;

  template <int kCount>
  CUTLASS_DEVICE static T start(T const (&values)[kCount], int32_t const (&)[kCount]) {
    T state = values[0];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 1; i < kCount; ++i) state = Derived::combine(state, values[i]);
    return state;
  }
  CUTLASS_DEVICE static T finish(T state) { return state; }
};

}  // namespace detail

template <class T>
struct Sum : detail::Fold<Sum<T>, T> {
  CUTLASS_DEVICE static T neutral() { return 0; }
  CUTLASS_DEVICE static T combine(T a, T b) { return T(detail::Wrapping<T>(a) + b); }
};

template <class T>
struct Prod : detail::Fold<Prod<T>, T> {
  CUTLASS_DEVICE static T neutral() { return 1; }
  CUTLASS_DEVICE static T combine(T a, T b) { return T(detail::Wrapping<T>(a) * b); }
};

template <class T>
struct Amax : detail::Fold<Amax<T>, T> {
  CUTLASS_DEVICE static T neutral() { return detail::kLowest<T>; }
  CUTLASS_DEVICE static T combine(T a, T b) { return evt::larger(a, b); }
};

template <class T>
struct Amin : detail::Fold<Amin<T>, T> {
  CUTLASS_DEVICE static T neutral() { return detail::kHighest<T>; }
  CUTLASS_DEVICE static T combine(T a, T b) { return evt::smaller(a, b); }
};

template <class T>
struct LogSumExp {
  using Value = float;
  // Stands for peak + log(sum). The peak is kept finite, so that no infinities are subtracted:
  // an infinite or NaN element shows in the sum.
  struct alignas(8) State {
    float peak, sum;
  };

  CUTLASS_DEVICE static float neutral() { return -kInf; }

  template <int kCount>
  CUTLASS_DEVICE static State start(float const (&values)[kCount],
                                    int32_t const (&positions)[kCount]) {
    // By Amax's instructions, so that one of the same values comes for free.
    float const peak = fminf(fmaxf(Amax<float>::start(values, positions), -kLargest), kLargest);
    float sum = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) sum += fast::exp(values[i] - peak);
    return {peak, sum};
  }

  CUTLASS_DEVICE static State combine(State a, State b) {
    float const scale = fast::exp(-fabsf(a.peak - b.peak));
    bool const is_first = a.peak > b.peak;
    return {fmaxf(a.peak, b.peak), fmaf(is_first ? b.sum : a.sum, scale, is_first ? a.sum : b.sum)};
  }

  CUTLASS_DEVICE static float finish(State state) { return state.peak + logf(state.sum); }

 private:
  static constexpr float kLargest = std::numeric_limits<float>::max();
};

// The log-sum-exp of the elements less the largest one, which is NaN if that is infinite.
template <class T>
struct ShiftedLogSumExp : LogSumExp<T> {
  CUTLASS_DEVICE static float finish(typename LogSumExp<T>::State state) {
    return state.sum > 0 && state.sum < kInf ? logf(state.sum) : kNaN;
  }
};

// Reads the largest element from the state of a log-sum-exp.
struct Peak {
  CUTLASS_DEVICE static float finish(LogSumExp<float>::State state) {
    return state.sum == 0 ? -kInf : state.sum < kInf ? state.peak : state.sum;
  }
};

// That of the softmax of the elements. One that is -inf adds nothing.
template <class T>
struct Entropy {
  using Value = float;
  // As in LogSumExp. `weighted` is the sum of d * exp(d), for each element's d = x - peak.
  struct State {
    float peak, sum, weighted;
  };

  CUTLASS_DEVICE static float neutral() { return -kInf; }

  template <int kCount>
  CUTLASS_DEVICE static State start(float const (&values)[kCount],
                                    int32_t const (&positions)[kCount]) {
    auto const [peak, sum] = LogSumExp<float>::start(values, positions);
    float weighted = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      weighted = fmaf(fast::exp(values[i] - peak), fmaxf(values[i] - peak, kFarBelow), weighted);
    }
    return {peak, sum, weighted};
  }

  CUTLASS_DEVICE static State combine(State a, State b) {
    State const high = a.peak > b.peak ? a : b, low = a.peak > b.peak ? b : a;
    float const drop = fmaxf(low.peak - high.peak, kFarBelow), scale = fast::exp(drop);
    return {high.peak, fmaf(low.sum, scale, high.sum),
            fmaf(fmaf(drop, low.sum, low.weighted), scale, high.weighted)};
  }

  CUTLASS_DEVICE static float finish(State state) {
    return logf(state.sum) - state.weighted / state.sum;
  }

 private:
  static constexpr float kFarBelow = -200;  // Its exp is 0, and 0 times it is no NaN.
};

// The sum of the squared distances from the mean. Each part keeps its own mean, as in the method of
// Chan, Golub and LeVeque, so a small spread around a large mean keeps its digits.
template <class T>
struct Spread {
  using Value = float;
  struct State {
    float count, mean, squares;
  };

  CUTLASS_DEVICE static float neutral() { return 0; }

  template <int kCount>
  CUTLASS_DEVICE static State start(float const (&values)[kCount],
                                    int32_t const (&positions)[kCount]) {
    float count = 0, squares = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) count += positions[i] != kNowhere;
    float const mean = Sum<float>::start(values, positions) / fmaxf(count, 1);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      float const distance = positions[i] != kNowhere ? values[i] - mean : 0;
      squares = fmaf(distance, distance, squares);
    }
    return {count, mean, squares};
  }

  CUTLASS_DEVICE static State combine(State a, State b) {
    // In an order that does not depend on which came first.
    bool const is_first = a.count > b.count || (a.count == b.count && a.mean > b.mean);
    State const most = is_first ? a : b, rest = is_first ? b : a;
    float const count = a.count + b.count, gap = rest.mean - most.mean;
    float const shift = gap * (rest.count / fmaxf(count, 1));
    return {count, most.mean + shift, a.squares + b.squares + gap * (shift * most.count)};
  }

  CUTLASS_DEVICE static float finish(State state) { return state.squares; }
};

// The lowest position among the largest values. NaN is the largest.
template <class T>
struct Argmax {
  using Value = T;
  struct alignas(2 * sizeof(T)) State {
    T value;
    int32_t position;
  };

  CUTLASS_DEVICE static T neutral() { return detail::kLowest<T>; }

  template <int kCount>
  CUTLASS_DEVICE static State start(T const (&values)[kCount], int32_t const (&positions)[kCount]) {
    State state{Amax<T>::start(values, positions), kNowhere};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      bool const is_peak = values[i] == state.value || values[i] != values[i];
      state.position = least(state.position, is_peak ? positions[i] : kNowhere);
    }
    return state;
  }

  CUTLASS_DEVICE static State combine(State a, State b) {
    bool const a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
    bool const is_tie = a.value == b.value || (a_is_nan && b_is_nan);
    return (is_tie ? a.position < b.position : a_is_nan || a.value > b.value) ? a : b;
  }

  CUTLASS_DEVICE static int64_t finish(State state) { return state.position % kNowhere; }
};

// The state of no elements at all.
template <class Reducer>
CUTLASS_DEVICE typename Reducer::State empty_state() {
  typename Reducer::Value const values[] = {Reducer::neutral()};
  int32_t const positions[] = {kNowhere};
  return Reducer::start(values, positions);
}

}  // namespace evt
