// wgmma, the instruction with which a warp group multiplies 64 rows of its left operand by up to
// 256 of its right one, 32 bytes deep. The sums lie in registers, and so may the left operand.
//
// PTX lists every register, so no template can take the width. Parsing all widths for all types, as
// CuTe does, is slow. A kernel therefore declares the one that it needs with `EVT_WGMMA`.
#pragma once

#include <cutlass/cutlass.h>

#include <cstdint>

namespace evt::sm90 {

// Comes before the first instruction of a batch.
CUTLASS_DEVICE void open_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

CUTLASS_DEVICE void commit_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until all but the last `kPending` batches are complete.
template <int kPending>
CUTLASS_DEVICE void await_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that the instructions are asynchronous. It moves no use of the sums
// past this.
CUTLASS_DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
CUTLASS_DEVICE void pin(int32_t& sum) { asm volatile("" : "+r"(sum)::"memory"); }
CUTLASS_DEVICE void pin(uint32_t& pair) { asm volatile("" : "+r"(pair)::"memory"); }

template <class T, int kCount>
CUTLASS_DEVICE void pin(T (&sums)[kCount]) {
  CUTLASS_PRAGMA_UNROLL
  for (T& sum : sums) pin(sum);
}

}  // namespace evt::sm90

// clang-format off
// Declares `struct Name`. `types` is the opcode's end, as in "k16.f32.bf16.bf16", and `flags` are the
// immediate operands that these types take. Without `adds`, the sums start from zero.
// The other operands pose as outputs, so that they have the same numbers at every width.
#define EVT_WGMMA(Name, Sum_, width, types, flags)                                               \
  struct Name {                                                                                  \
    using Sum = Sum_;                                                                            \
    static constexpr int kSums = width / 2;                                                      \
    CUTLASS_DEVICE static void issue(Sum (&x)[width / 2], uint64_t left, uint64_t right,         \
                                     int adds) {                                                 \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;"                                       \
                   "  wgmma.mma_async.sync.aligned.m64n" #width types                            \
                   "  {%3, %4, %5, %6" EVT_SUMS_##width(EVT_NUMBERS) "}, %0, %1, p" flags "; }"  \
                   : "+l"(left), "+l"(right),                                                    \
                     "+r"(adds) EVT_BIND_##Sum_(0) EVT_SUMS_##width(EVT_BIND_##Sum_));           \
    }                                                                                            \
  }

// The same with the left operand in four registers. Their numbers follow the sums', so `left` lists
// them. Operand 0 only keeps the numbers of the others as they are above.
#define EVT_WGMMA_FROM_REGISTERS(Name, width, types, flags, left)                                \
  struct Name {                                                                                  \
    CUTLASS_DEVICE static void issue(float (&x)[width / 2], uint32_t const (&pairs)[4],          \
                                     uint64_t right, int adds) {                                 \
      int unused = 0;                                                                            \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;"                                       \
                   "  wgmma.mma_async.sync.aligned.m64n" #width types                            \
                   "  {%3, %4, %5, %6" EVT_SUMS_##width(EVT_NUMBERS) "}, {" left "}, %1, p"      \
                   flags "; }"                                                                   \
                   : "+r"(unused), "+l"(right),                                                  \
                     "+r"(adds) EVT_BIND_float(0) EVT_SUMS_##width(EVT_BIND_float)               \
                   : "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));                \
    }                                                                                            \
  }

#define EVT_NUMBERS(i, a, b, c, d) ", %" #a ", %" #b ", %" #c ", %" #d
#define EVT_BIND_float(i, ...) , "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3])
#define EVT_BIND_int32_t(i, ...) , "+r"(x[i]), "+r"(x[i + 1]), "+r"(x[i + 2]), "+r"(x[i + 3])

// Each further 8 of the width add four sums: F(the index of the first, their operands' numbers).
#define EVT_SUMS_8(F)
#define EVT_SUMS_16(F) EVT_SUMS_8(F) F(4, 7, 8, 9, 10)
#define EVT_SUMS_24(F) EVT_SUMS_16(F) F(8, 11, 12, 13, 14)
#define EVT_SUMS_32(F) EVT_SUMS_24(F) F(12, 15, 16, 17, 18)
#define EVT_SUMS_40(F) EVT_SUMS_32(F) F(16, 19, 20, 21, 22)
#define EVT_SUMS_48(F) EVT_SUMS_40(F) F(20, 23, 24, 25, 26)
#define EVT_SUMS_56(F) EVT_SUMS_48(F) F(24, 27, 28, 29, 30)
#define EVT_SUMS_64(F) EVT_SUMS_56(F) F(28, 31, 32, 33, 34)
#define EVT_SUMS_72(F) EVT_SUMS_64(F) F(32, 35, 36, 37, 38)
#define EVT_SUMS_80(F) EVT_SUMS_72(F) F(36, 39, 40, 41, 42)
#define EVT_SUMS_88(F) EVT_SUMS_80(F) F(40, 43, 44, 45, 46)
#define EVT_SUMS_96(F) EVT_SUMS_88(F) F(44, 47, 48, 49, 50)
#define EVT_SUMS_104(F) EVT_SUMS_96(F) F(48, 51, 52, 53, 54)
#define EVT_SUMS_112(F) EVT_SUMS_104(F) F(52, 55, 56, 57, 58)
#define EVT_SUMS_120(F) EVT_SUMS_112(F) F(56, 59, 60, 61, 62)
#define EVT_SUMS_128(F) EVT_SUMS_120(F) F(60, 63, 64, 65, 66)
#define EVT_SUMS_136(F) EVT_SUMS_128(F) F(64, 67, 68, 69, 70)
#define EVT_SUMS_144(F) EVT_SUMS_136(F) F(68, 71, 72, 73, 74)
#define EVT_SUMS_152(F) EVT_SUMS_144(F) F(72, 75, 76, 77, 78)
#define EVT_SUMS_160(F) EVT_SUMS_152(F) F(76, 79, 80, 81, 82)
#define EVT_SUMS_168(F) EVT_SUMS_160(F) F(80, 83, 84, 85, 86)
#define EVT_SUMS_176(F) EVT_SUMS_168(F) F(84, 87, 88, 89, 90)
#define EVT_SUMS_184(F) EVT_SUMS_176(F) F(88, 91, 92, 93, 94)
#define EVT_SUMS_192(F) EVT_SUMS_184(F) F(92, 95, 96, 97, 98)
#define EVT_SUMS_200(F) EVT_SUMS_192(F) F(96, 99, 100, 101, 102)
#define EVT_SUMS_208(F) EVT_SUMS_200(F) F(100, 103, 104, 105, 106)
#define EVT_SUMS_216(F) EVT_SUMS_208(F) F(104, 107, 108, 109, 110)
#define EVT_SUMS_224(F) EVT_SUMS_216(F) F(108, 111, 112, 113, 114)
#define EVT_SUMS_232(F) EVT_SUMS_224(F) F(112, 115, 116, 117, 118)
#define EVT_SUMS_240(F) EVT_SUMS_232(F) F(116, 119, 120, 121, 122)
#define EVT_SUMS_248(F) EVT_SUMS_240(F) F(120, 123, 124, 125, 126)
#define EVT_SUMS_256(F) EVT_SUMS_248(F) F(124, 127, 128, 129, 130)
// clang-format on
