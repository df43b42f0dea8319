// How the elements of tensors lie in memory, and how they become numbers.
//
// CUTLASS's narrow floats serve only as names here. The headers that define them would double the
// time of a build.
#pragma once

#include <cutlass/cutlass.h>

#include <cstdint>
#include <type_traits>

#include "../ops/math.hpp"

namespace cutlass {
struct half_t;
struct bfloat16_t;
struct float_e4m3_t;
struct float_e5m2_t;
}  // namespace cutlass

namespace evt {

template <class Element, class... Candidates>
constexpr bool kIsAnyOf = (std::is_same_v<Element const, Candidates const> || ...);

// A complete type of an element's size.
template <class Element>
using Bits = std::conditional_t<
    kIsAnyOf<Element, cutlass::half_t, cutlass::bfloat16_t>, uint16_t,
    std::conditional_t<kIsAnyOf<Element, cutlass::float_e4m3_t, cutlass::float_e5m2_t>, uint8_t,
                       std::remove_const_t<Element>>>;

template <class Element>
constexpr int kSizeOf = sizeof(Bits<Element>);

// The type in which arithmetic on an element is done. Booleans travel between nodes as 0 and 1.
template <class Element>
using Wide = std::conditional_t<std::is_integral_v<Element>,
                                std::conditional_t<kSizeOf<Element> == 8, int64_t, int32_t>, float>;

template <class T>
CUTLASS_HOST_DEVICE constexpr T least(T x, T y) {
  return x < y ? x : y;
}

namespace detail {

// Before SM89, e4m3 is moved by hand: times this, a float has its exponent and leading fraction.
constexpr float kE4m3Scale = 0x1p-120f;

// The value of an element of 8 or 16 bits, which are the lowest of `bits`.
template <class Element>
CUTLASS_DEVICE Wide<Element> decode(uint32_t bits) {
  if constexpr (std::is_integral_v<Element>) {
    return Bits<Element>(bits);
  } else if constexpr (kIsAnyOf<Element, cutlass::bfloat16_t>) {
    return __uint_as_float(bits << 16);
  } else if constexpr (kIsAnyOf<Element, cutlass::half_t>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(bits)));
    return value;
  } else if constexpr (kIsAnyOf<Element, cutlass::float_e5m2_t>) {
    return decode<cutlass::half_t>(bits << 8);
  } else {
#if __CUDA_ARCH__ >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(bits)));
    return decode<cutlass::half_t>(halves);
#else
    float const scaled = __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20);
    return (bits & 0x7f) == 0x7f ? kNaN : scaled * (1 / kE4m3Scale);
#endif
  }
}

// The bits of two such elements. Floats round to nearest even, and those of 8 bits saturate.
// Integers are already in range.
template <class Element>
CUTLASS_DEVICE uint32_t encode(Wide<Element> low, Wide<Element> high) {
  if constexpr (std::is_integral_v<Element>) {
    return uint8_t(low) | uint8_t(high) << 8;
  } else if constexpr (kSizeOf<Element> == 2) {
    uint32_t bits;
    if constexpr (kIsAnyOf<Element, cutlass::half_t>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    }
    return bits;
  } else {
    constexpr bool kIsE4m3 = kIsAnyOf<Element, cutlass::float_e4m3_t>;
#if __CUDA_ARCH__ >= 890
    uint16_t bits;
    if constexpr (kIsE4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    }
    return bits;
#else
    auto const byte = [](float value) -> uint32_t {
      if (!kIsE4m3) return encode<cutlass::half_t>(to_e5m2(value), 0) >> 8;
      uint32_t const scaled = __float_as_uint(to_e4m3(value) * kE4m3Scale);
      return (scaled >> 24 & 0x80) | (scaled >> 20 & 0x7f);
    };
    return byte(low) | byte(high) << 8;
#endif
  }
}

}  // namespace detail

// Neighbouring elements that move in one instruction.
template <class Element, int kLength>
struct alignas(kSizeOf<Element>* kLength) Run {
  static constexpr int kSize = kSizeOf<Element>, kBytes = kSize * kLength;
  // Narrow elements share a register.
  using Word =
      std::conditional_t<kSize >= 4, Bits<Element>,
                         std::conditional_t<kBytes >= 4, uint32_t,
                                            std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>;
  static constexpr int kPerWord = sizeof(Word) / kSize;

  Word words[kLength / kPerWord];

  // `value(i)` gives element i.
  template <class Values>
  CUTLASS_DEVICE static Run of(Values const& value) {
    Run run{};
    if constexpr (kSize >= 4) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kLength; ++i) run.words[i] = value(i);
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kLength; i += 2) {
        uint32_t const pair = detail::encode<Element>(value(i), kLength > 1 ? value(i + 1) : 0);
        run.words[i / kPerWord] |= pair << i % kPerWord * kSize * 8;
      }
    }
    return run;
  }

  CUTLASS_DEVICE Wide<Element> operator[](int i) const {
    if constexpr (kSize >= 4) {
      return words[i];
    } else {
      return detail::decode<Element>(words[i / kPerWord] >> i % kPerWord * kSize * 8);
    }
  }
};

}  // namespace evt
