// Reduces the numbers on standard input as a kernel does: a few in each thread, with some padding
// among them, and then the threads' states in a tree. Prints the entropy and the spread.
#include <cstdio>
#include <cstring>
#include <vector>

#include <cuda_runtime.h>
#include <cutlass/cutlass.h>
#undef CUTLASS_DEVICE
#define CUTLASS_DEVICE inline
float __uint_as_float(unsigned);
unsigned __float_as_uint(float);

#include "evt/ops/reducers.hpp"

template <class Reducer>
float reduce(std::vector<float> const& numbers) {
  std::vector<typename Reducer::State> states{evt::empty_state<Reducer>()};
  for (size_t first = 0; first < numbers.size() + 8; first += 8) {
    float values[8];
    int32_t positions[8];
    for (size_t i = 0; i < 8; ++i) {
      bool const counts = first + i < numbers.size();
      values[i] = counts ? numbers[first + i] : Reducer::neutral();
      positions[i] = counts ? 0 : evt::kNowhere;
    }
    states.push_back(Reducer::start(values, positions));
  }
  for (size_t i = 0; i + 1 < states.size(); i += 2) {
    auto const one = Reducer::combine(states[i], states[i + 1]);
    float const x = Reducer::finish(one), y = Reducer::finish(Reducer::combine(states[i + 1], states[i]));
    if (x != y && x == x) __builtin_trap();
    states.push_back(one);
  }
  return Reducer::finish(states.back());
}

int main() {
  std::vector<float> numbers;
  for (float x; std::scanf("%f", &x) == 1;) numbers.push_back(x);
  std::printf("%.9g %.9g", reduce<evt::Entropy<float>>(numbers), reduce<evt::Spread<float>>(numbers));
}
