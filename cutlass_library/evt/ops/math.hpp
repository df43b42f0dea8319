// The scalar math that generated functors call, on float, int32_t, int64_t and bool.
//
// Edge values mean what they mean in NumPy and PyTorch. The header needs no CUTLASS and compiles
// with nvcc (sm_80 and up) or a host compiler. Fused multiply-adds are written out, since kernels
// are built with -fmad=false.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define EVT_FUNCTION __host__ __device__ __forceinline__
#else
#define EVT_FUNCTION inline
#endif

namespace evt {

constexpr float kInf = __builtin_huge_valf();
constexpr float kNaN = __builtin_nanf("");

// Integer arithmetic wraps. It is done without a sign, because signed overflow is undefined.

namespace detail {
EVT_FUNCTION uint32_t bits(int32_t x) { return uint32_t(x); }
EVT_FUNCTION uint64_t bits(int64_t x) { return uint64_t(x); }
}  // namespace detail

template <class T> EVT_FUNCTION T add(T x, T y) { return T(detail::bits(x) + detail::bits(y)); }
template <class T> EVT_FUNCTION T sub(T x, T y) { return T(detail::bits(x) - detail::bits(y)); }
template <class T> EVT_FUNCTION T mul(T x, T y) { return T(detail::bits(x) * detail::bits(y)); }
template <class T> EVT_FUNCTION T neg(T x) { return evt::sub(T(0), x); }

// One to one, and each bit of the input flips each of the result half of the time. These are the last
// steps of MurmurHash3 and of SplitMix64.
EVT_FUNCTION int32_t scramble(int32_t x) {
  uint32_t h = detail::bits(x);
  h = (h ^ h >> 16) * 0x85ebca6bu;
  h = (h ^ h >> 13) * 0xc2b2ae35u;
  return int32_t(h ^ h >> 16);
}
EVT_FUNCTION int64_t scramble(int64_t x) {
  uint64_t h = detail::bits(x);
  h = (h ^ h >> 30) * 0xbf58476d1ce4e5b9u;
  h = (h ^ h >> 27) * 0x94d049bb133111ebu;
  return int64_t(h ^ h >> 31);
}

// Functions of any one type. Floats are specialisations and not overloads, so that operands of
// two different types fail to compile instead of being rounded to float.

// Plain C++, since the compiler merges no repeats of `asm`, nor of what follows from it: math on a
// value that a whole row shares would be done again for each element.
template <class T> EVT_FUNCTION T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> EVT_FUNCTION T minimum(T x, T y) { return x < y || x != x ? x : y; }

// The same in one instruction, for values that do differ from element to element.
template <class T> EVT_FUNCTION T larger(T x, T y) { return evt::maximum(x, y); }
template <class T> EVT_FUNCTION T smaller(T x, T y) { return evt::minimum(x, y); }
#ifdef __CUDA_ARCH__
template <> EVT_FUNCTION float larger(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
template <> EVT_FUNCTION float smaller(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#endif

template <class T> EVT_FUNCTION T relu(T x) { return evt::larger(x, T(0)); }

template <class T> EVT_FUNCTION T abs(T x) { return x < 0 ? evt::neg(x) : x; }
template <> EVT_FUNCTION float abs(float x) { return fabsf(x); }

// Halves go to the even neighbour.
template <class T> EVT_FUNCTION T round(T x) { return x; }
template <> EVT_FUNCTION float round(float x) { return rintf(x); }

template <class T> EVT_FUNCTION T floor(T x) { return x; }
template <> EVT_FUNCTION float floor(float x) { return floorf(x); }

template <class T> EVT_FUNCTION T ceil(T x) { return x; }
template <> EVT_FUNCTION float ceil(float x) { return ceilf(x); }

template <class T> EVT_FUNCTION T trunc(T x) { return x; }
template <> EVT_FUNCTION float trunc(float x) { return truncf(x); }

// That of NaN is 0.
template <class T> EVT_FUNCTION T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : T(0); }

// A count that is negative, or as large as the type is wide, shifts every bit out.
template <class T> EVT_FUNCTION T left_shift(T x, T count) {
  return detail::bits(count) < 8 * sizeof(T) ? T(detail::bits(x) << count) : T(0);
}
template <class T> EVT_FUNCTION T right_shift(T x, T count) {
  return x >> (detail::bits(count) < 8 * sizeof(T) ? count : T(8 * sizeof(T) - 1));
}

// The remainder has the dividend's sign. An integer divisor of 0 gives 0.
template <class T> EVT_FUNCTION T fmod(T x, T y) {
  return y == 0 || y == -1 ? 0 : x % y;  // The smallest integer over -1 overflows.
}
template <> EVT_FUNCTION float fmod(float x, float y) { return fmodf(x, y); }

// The same, with the divisor's sign.
template <class T> EVT_FUNCTION T mod(T x, T y) {
  T const rest = evt::fmod(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}
template <> EVT_FUNCTION float mod(float x, float y) {
  float const rest = fmodf(x, y);
  if (rest == 0) return copysignf(0.0f, y);
  return (rest < 0) != (y < 0) ? rest + y : rest;
}

// The quotient that goes with `mod`.
template <class T> EVT_FUNCTION T floordiv(T x, T y) {
  if (y == 0) return 0;
  if (y == -1) return evt::neg(x);
  T const rest = x % y;
  return x / y - T(rest != 0 && (rest < 0) != (y < 0));
}
template <> EVT_FUNCTION float floordiv(float x, float y) {
  if (y == 0) return x / y;
  // Not floorf(x / y): that quotient may round up to a whole number, as in 1.0f / 0.1f.
  float const rest = fmodf(x, y);
  float const whole = rintf((x - rest) / y) - float(rest != 0 && (rest < 0) != (y < 0));
  return whole == 0 ? copysignf(0.0f, x / y) : whole;
}

// Functions of floats, accurate to a few units in the last place.

namespace detail {
constexpr float kLog2e = 1.44269504f;
constexpr float kSqrtHalf = 0.707106781f;
constexpr float kGeluLinear = 0.797884561f;  // sqrt(2 / pi)
constexpr float kGeluCubic = 0.0356774081f;  // 0.044715 sqrt(2 / pi)

EVT_FUNCTION float gelu_tanh_argument(float x) { return x * fmaf(x * x, kGeluCubic, kGeluLinear); }
}  // namespace detail

EVT_FUNCTION float fma(float x, float y, float z) { return fmaf(x, y, z); }
EVT_FUNCTION float pow(float x, float y) { return powf(x, y); }
EVT_FUNCTION float exp(float x) { return expf(x); }
EVT_FUNCTION float exp2(float x) { return exp2f(x); }
EVT_FUNCTION float expm1(float x) { return expm1f(x); }
EVT_FUNCTION float log(float x) { return logf(x); }
EVT_FUNCTION float log2(float x) { return log2f(x); }
EVT_FUNCTION float log1p(float x) { return log1pf(x); }
EVT_FUNCTION float sqrt(float x) { return sqrtf(x); }
EVT_FUNCTION float sin(float x) { return sinf(x); }
EVT_FUNCTION float cos(float x) { return cosf(x); }
EVT_FUNCTION float erf(float x) { return erff(x); }
EVT_FUNCTION float tanh(float x) { return tanhf(x); }

EVT_FUNCTION float rsqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1.0f / sqrtf(x);
#endif
}

EVT_FUNCTION float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
EVT_FUNCTION float silu(float x) { return x / (1.0f + expf(-x)); }
EVT_FUNCTION float normal_cdf(float x) { return 0.5f * erfcf(x * -detail::kSqrtHalf); }
EVT_FUNCTION float gelu(float x) { return x * normal_cdf(x); }
EVT_FUNCTION float softplus(float x) { return evt::relu(x) + log1pf(expf(-fabsf(x))); }

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
EVT_FUNCTION float gelu_tanh(float x) {
  return x / (1.0f + expf(-2.0f * detail::gelu_tanh_argument(x)));
}

EVT_FUNCTION float hardswish(float x) {
  return x * (fminf(fmaxf(x + 3.0f, 0.0f), 6.0f) * (1.0f / 6.0f));
}

// What `fast_math` uses, built on the GPU's approximate instructions. On the host, exact functions
// stand in for those. evt's docs/operations.md lists the error bounds.
namespace fast {

EVT_FUNCTION float exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

EVT_FUNCTION float log2(float x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return log2f(x);
#endif
}

EVT_FUNCTION float tanh(float x) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

EVT_FUNCTION float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0f / x;
#endif
}

// Clamps to [0, 1], with NaN as 0. On the device it folds into the instruction that gives x.
EVT_FUNCTION float saturate(float x) {
#ifdef __CUDA_ARCH__
  return __saturatef(x);
#else
  return x > 0.0f ? fminf(x, 1.0f) : 0.0f;
#endif
}

EVT_FUNCTION float exp(float x) { return fast::exp2(x * detail::kLog2e); }

// Not through tanh, which would turn small probabilities into 0 and their logarithms into -inf.
EVT_FUNCTION float sigmoid(float x) { return fast::reciprocal(1.0f + fast::exp(-x)); }

EVT_FUNCTION float silu(float x) {
  float const half = 0.5f * x;
  return fmaf(half, fast::tanh(half), half);
}

EVT_FUNCTION float gelu_tanh(float x) {
  float const half = 0.5f * x;
  return fmaf(half, fast::tanh(detail::gelu_tanh_argument(x)), half);
}

// The normal distribution's tail beyond |x| is 2^p(|x|). p minimises the largest error of that
// tail, with p(0) = -1, and falls for ever, so large arguments need no clamp.
EVT_FUNCTION float normal_cdf(float x) {
  float const a = fabsf(x);
  float p = fmaf(a, -0.000520448724f, 0.00739746494f);
  p = fmaf(a, p, -0.0525611676f);
  p = fmaf(a, p, -0.459254712f);
  p = fmaf(a, p, -1.15109134f);
  float const tail = fast::exp2(fmaf(a, p, -1.0f));
  return x > 0.0f ? 1.0f - tail : tail;
}

EVT_FUNCTION float gelu(float x) { return x * fast::normal_cdf(x); }

// relu(x) + log1p(t) for t = exp(-|x|). p minimises the largest relative error of log1p(t) / t
// on [0, 1], so tiny results keep their digits.
EVT_FUNCTION float softplus(float x) {
  float const t = fast::exp(-fabsf(x));
  float p = fmaf(t, -0.0247336403f, 0.103590645f);
  p = fmaf(t, p, -0.212402701f);
  p = fmaf(t, p, 0.326225638f);
  p = fmaf(t, p, -0.499539435f);
  return fmaf(t, fmaf(t, p, 1.0f), evt::relu(x));
}

EVT_FUNCTION float hardswish(float x) { return x * fast::saturate(fmaf(x, 1.0f / 6.0f, 0.5f)); }

}  // namespace fast

// Conversions. Each gives the converted value in the type in which arithmetic on it is done.
// Floats round to nearest even, and NaN stays NaN.

namespace detail {

template <class To, class From> EVT_FUNCTION To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <class T> EVT_FUNCTION T clamp(T x, T low, T high) {
  return evt::minimum(evt::maximum(x, low), high);
}

// Rounds to a format of `fraction_bits` whose smallest normal number is `smallest`, by adding a
// power of two so large that its last place is the format's. |x| must be far below 2^100.
EVT_FUNCTION float round_to_format(float x, int fraction_bits, float smallest) {
  uint32_t const exponent = bit_cast<uint32_t>(fmaxf(fabsf(x), smallest)) & 0x7f800000u;
  float const large = bit_cast<float>(exponent + (uint32_t(23 - fraction_bits) << 23));
  return copysignf((fabsf(x) + large) - large, x);
}

}  // namespace detail

EVT_FUNCTION int32_t to_bits(float x) { return detail::bit_cast<int32_t>(x); }
EVT_FUNCTION float from_bits(int32_t bits) { return detail::bit_cast<float>(bits); }

EVT_FUNCTION float to_f16(float x) {
#ifdef __CUDA_ARCH__
  asm("{ .reg .b16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h; }" : "+f"(x));
  return x;
#else
  return fabsf(x) >= 65520.0f ? copysignf(kInf, x) : detail::round_to_format(x, 10, 0x1p-14f);
#endif
}

EVT_FUNCTION float to_bf16(float x) {
#ifdef __CUDA_ARCH__
  uint32_t pair;  // A bf16 above 16 zero bits is its own f32.
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return __uint_as_float(pair);
#else
  uint32_t const bits = detail::bit_cast<uint32_t>(x);
  return x != x ? x : detail::bit_cast<float>((bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u);
#endif
}

// The 8-bit floats saturate, infinities included.

EVT_FUNCTION float to_e4m3(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 bytes, low, high; .reg .b32 halves;\n"
      "  cvt.rn.satfinite.e4m3x2.f32 bytes, %0, %0; cvt.rn.f16x2.e4m3x2 halves, bytes;\n"
      "  mov.b32 {low, high}, halves; cvt.f32.f16 %0, low; }"
      : "+f"(x));
  return x;
#else
  return detail::round_to_format(detail::clamp(x, -448.0f, 448.0f), 3, 0x1p-6f);
#endif
}

EVT_FUNCTION float to_e5m2(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 bytes, low, high; .reg .b32 halves;\n"
      "  cvt.rn.satfinite.e5m2x2.f32 bytes, %0, %0; cvt.rn.f16x2.e5m2x2 halves, bytes;\n"
      "  mov.b32 {low, high}, halves; cvt.f32.f16 %0, low; }"
      : "+f"(x));
  return x;
#else
  return detail::round_to_format(detail::clamp(x, -57344.0f, 57344.0f), 2, 0x1p-14f);
#endif
}

// Float to integer truncates and saturates, with NaN as 0. i64 to i32 wraps.

template <class T> EVT_FUNCTION int32_t to_i32(T x) { return int32_t(x); }
template <> EVT_FUNCTION int32_t to_i32(float x) {
#ifdef __CUDA_ARCH__
  return __float2int_rz(x);
#else
  return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : int32_t(fmaxf(x, -0x1p31f));
#endif
}

template <class T> EVT_FUNCTION int64_t to_i64(T x) { return int64_t(x); }
template <> EVT_FUNCTION int64_t to_i64(float x) {
  if (x != x) return 0;  // The GPU would give the smallest integer.
#ifdef __CUDA_ARCH__
  return __float2ll_rz(x);
#else
  return x >= 0x1p63f ? INT64_MAX : int64_t(fmaxf(x, -0x1p63f));
#endif
}

// The 8-bit integers saturate.

template <class T> EVT_FUNCTION int32_t to_i8(T x) { return detail::clamp(to_i32(x), -128, 127); }
template <> EVT_FUNCTION int32_t to_i8(int64_t x) {
  return int32_t(detail::clamp<int64_t>(x, -128, 127));
}

template <class T> EVT_FUNCTION int32_t to_u8(T x) { return detail::clamp(to_i32(x), 0, 255); }
template <> EVT_FUNCTION int32_t to_u8(int64_t x) {
  return int32_t(detail::clamp<int64_t>(x, 0, 255));
}

}  // namespace evt
