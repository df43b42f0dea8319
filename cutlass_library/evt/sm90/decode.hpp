// Turns narrow weights in a stage into the 16-bit registers that wgmma takes as its left operand.
//
// For each instruction, thread c of a quad holds four pairs of neighbours along k: steps 2c and
// 2c + 8, of two columns 8 apart. A decoder's `pairs` gives those of one column for 32 steps, in the
// order of k.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstring>

#include "stage.hpp"

namespace evt::sm90 {

namespace detail {

template <class To, class From>
CUTLASS_HOST_DEVICE To same_bits(From const& from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class Half>
constexpr bool kIsBf16 = std::is_same_v<Half, cutlass::bfloat16_t>;

template <class Half>
using Pair = std::conditional_t<kIsBf16<Half>, __nv_bfloat162, __half2>;

template <class Half>
CUTLASS_HOST_DEVICE uint32_t times(uint32_t x, uint32_t y) {
  return same_bits<uint32_t>(__hmul2(same_bits<Pair<Half>>(x), same_bits<Pair<Half>>(y)));
}

template <class Half>
CUTLASS_HOST_DEVICE uint32_t rounded(float2 x) {
  if constexpr (kIsBf16<Half>) {
    return same_bits<uint32_t>(__float22bfloat162_rn(x));
  } else {
    return same_bits<uint32_t>(__float22half2_rn(x));
  }
}

CUTLASS_HOST_DEVICE constexpr uint32_t twice(uint32_t half) { return (half & 0xffff) * 0x10001; }

// One instruction, where the compiler would make two.
CUTLASS_HOST_DEVICE uint32_t masked_into(uint32_t x, uint32_t mask, uint32_t rest) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(rest));
  return x;
#else
  return (x & mask) | rest;
#endif
}

}  // namespace detail

// Where a thread's weights are: `row` of the stage at `codes`, from `depth` steps into it. `k` counts
// the same step from the start of the product.
template <class Loader>
struct Weights {
  char const* codes;
  typename Loader::Scales const& scales;
  unsigned row, thread, depth, k;

  template <class T>
  CUTLASS_HOST_DEVICE uint32_t read(unsigned byte) const {
    return *reinterpret_cast<T const*>(codes + Loader::offset_of(row, byte));
  }
  // Of scales that are `span` deep.
  CUTLASS_HOST_DEVICE uint32_t word(unsigned span) const {
    return scales.words[depth / span][row / Loader::Scales::kUnit];
  }
};

// A loader of bytes that hold two weights each, in the order of evt/ir/packing.py.
template <class Loader>
struct Nibbles : Loader {
  Status describe(Operand const& operand, int columns, Problem problem) {
    problem.k /= 2;
    return Loader::describe(operand, columns, problem);
  }
};

// Integers less a zero point, times a scale. Without zeros of its own a word has two scales.
template <class Half, int kGroup, bool kHasZeros>
struct Int4 {
  template <class Weights>
  CUTLASS_HOST_DEVICE static void pairs(Weights const& at, uint32_t (&pairs)[4]) {
    using namespace detail;
    // In the last bits of 128, or of 1024, a small integer is added to it.
    constexpr uint32_t kBase = twice(kIsBf16<Half> ? 0x4300 : 0x6400);
    uint32_t const word = at.word(kHasZeros ? kGroup : 2 * kGroup);
    uint32_t const scale = twice(kHasZeros ? word : word >> at.k / kGroup % 2 * 16);
    auto const zero = same_bits<Pair<Half>>(kBase | twice(kHasZeros ? word >> 16 : 8));
    uint32_t const codes = at.template read<uint32_t>(at.depth / 2 + at.thread % 4 * 4);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      auto const raised = same_bits<Pair<Half>>(masked_into(codes >> 4 * i, twice(15), kBase));
      pairs[i] = times<Half>(same_bits<uint32_t>(__hsub2(raised, zero)), scale);
    }
  }
};

// MXFP4: floats of four bits, with a power of two for each 32 of them.
template <class Half>
struct E2m1 {
  template <class Weights>
  CUTLASS_HOST_DEVICE static void pairs(Weights const& at, uint32_t (&pairs)[4]) {
    using namespace detail;
    using Bf16 = cutlass::bfloat16_t;
    uint32_t const exponent = at.word(128) >> at.k / 32 % 4 * 8 & 255;
    // 2^-127 is subnormal, and 255 stands for NaN.
    uint32_t const scale = twice(exponent << 7 | (uint8_t(exponent + 1) < 2 ? 0x40 : 0));
    uint32_t const codes = at.template read<uint32_t>(at.depth / 2 + at.thread % 4 * 4);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      // With its exponent in the last two bits of a bf16's, a code is 2^126 times too small.
      uint32_t const sign = codes << (12 - 4 * i) & twice(0x8000);
      uint32_t const small = masked_into(i < 2 ? codes << (6 - 4 * i) : codes >> (4 * i - 6),
                                         twice(0x01c0), sign);
      uint32_t const pair = times<Bf16>(times<Bf16>(small, twice(0x7e80)), scale);
      pairs[i] = kIsBf16<Half> ? pair
                               : rounded<Half>(__bfloat1622float2(same_bits<Pair<Bf16>>(pair)));
    }
  }
};

// FP8 or i8 weights as they are shipped, with or without an f32 scale for each 128 steps.
template <class Half, class Element>
struct Bytes {
  template <class Loader>
  CUTLASS_HOST_DEVICE static void pairs(Weights<Loader> const& at, uint32_t (&pairs)[4]) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      float2 pair = widened(at.template read<uint16_t>(at.depth + 8 * i + at.thread % 4 * 2));
      if constexpr (!std::is_same_v<typename Loader::Scales, NoScales>) {
        float const scale = detail::same_bits<float>(at.word(128));
        pair = {pair.x * scale, pair.y * scale};
      }
      pairs[i] = detail::rounded<Half>(pair);
    }
  }

 private:
  CUTLASS_HOST_DEVICE static float2 widened(uint32_t two) {
    if constexpr (std::is_integral_v<Element>) {
      // In the last bits of 2^23, which is faster than a conversion.
      auto const one = [](uint32_t byte) {
        return detail::same_bits<float>(byte ^ 0x4b000080) - (0x1p23f + 128);
      };
      return {one(two & 255), one(two >> 8)};
    } else {
      constexpr bool kIsE4m3 = std::is_same_v<Element, cutlass::float_e4m3_t>;
      return __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, kIsE4m3 ? __NV_E4M3 : __NV_E5M2));
    }
  }
};

// The left operands of the four instructions that start `depth` steps into a stage, for the 64
// columns of the tile from `first` on. `thread` counts within the warp group.
template <class Decoder, class Loader>
CUTLASS_HOST_DEVICE void decode(uint32_t (&left)[4][4], char const* codes,
                                typename Loader::Scales const& scales, unsigned first,
                                unsigned thread, unsigned depth, unsigned k) {
  CUTLASS_PRAGMA_UNROLL
  for (int r = 0; r < 2; ++r) {
    unsigned const row = Loader::row_for(first + thread / 32 * 16 + thread % 32 / 4 + 8 * r);
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
      Weights<Loader> const at{codes, scales, row, thread, depth + 32 * half, k + 32 * half};
      Decoder::pairs(at, pairs);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) left[2 * half + i / 2][i % 2 * 2 + r] = pairs[i];
    }
  }
}

}  // namespace evt::sm90
