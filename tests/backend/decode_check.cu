// Runs the SM90 kernel's own code for scales and narrow weights on the host, around models of TMA
// and of wgmma's registers. For each kernel it reads each part's bytes and words from a file, and
// appends to another the 16-bit weight that each step and column is multiplied with.
#include <cstdio>
#include <fstream>
#include <vector>

#include "evt/sm90/decode.hpp"
#include "evt/sm90/run_loader.hpp"
#include "evt/sm90/scales.hpp"

using namespace evt::sm90;
using Bf16 = cutlass::bfloat16_t;
using F16 = cutlass::half_t;

constexpr int kK = 416, kN = 320, kColumns = 128, kRun = 32;

template <class T>
std::vector<T> next(std::istream& file, size_t count) {
  std::vector<T> values(count);
  if (!file.read(reinterpret_cast<char*>(values.data()), count * sizeof(T))) __builtin_trap();
  return values;
}

template <class Decoder, int kInByte, int kDepth, int kBlockRows, int kSpan, class Order, int kParts>
void run(std::istream& given, std::ostream& found) {
  constexpr int kWidth = kN / kParts, kBlocks = (kWidth + kBlockRows - 1) / kBlockRows;
  constexpr int kRowBytes = kK / kInByte, kLineBytes = kDepth / kInByte < 128 ? 64 : 128;
  using Runs = RunLoader<uint8_t, Major::kK, kColumns, kDepth / kInByte, kRun, Order, kParts>;
  using Loader = WithScales<Runs, kDepth, kBlockRows, kSpan, kBlockRows == 1 ? 1 : kRun>;

  evt::Problem problem{1, kN, kK, 1};
  std::vector<uint8_t> codes[kParts];
  std::vector<uint32_t> words[kParts];
  for (int i = 0; i < kParts; ++i) {
    codes[i] = next<uint8_t>(given, kWidth * kRowBytes);
    words[i] = next<uint32_t>(given, (kK + kSpan - 1) / kSpan * kBlocks);
    problem.parts[i] = {{nullptr, 0, 0, {words[i].data(), 1, kBlocks, 0}}, kWidth};
  }
  Loader loader;
  loader.arrange(problem);
  if (loader.describe_scales(problem.parts[0].operand, problem)) __builtin_trap();

  std::vector<uint16_t> weights(kK * kN);
  for (int first = 0; first < kN; first += kColumns) {
    for (int step = 0; step * kDepth < kK; ++step) {
      std::vector<char> stage(Loader::kStageBytes);
      typename Loader::Boxes(loader, first, 0)
          .for_boxes(step * kDepth / kInByte, [&](auto& map, int const(&corner)[3], int offset) {
            auto const& part = codes[&map - reinterpret_cast<TensorMap<3> const*>(&loader)];
            for (int i = 0; i < kRun * kLineBytes; ++i) {
              int const byte = corner[0] + i % kLineBytes, column = corner[1] + i / kLineBytes;
              int const to = offset + i, swizzled = to ^ (to >> 7 & (kLineBytes / 16 - 1)) << 4;
              stage.at(swizzled) =
                  byte < kRowBytes && column < kWidth ? part.at(column * kRowBytes + byte) : 0;
            }
          });
      typename Loader::Scales scales;
      for (int lane = 0; lane < 32; ++lane) {
        typename Loader::Share(loader, first, 0, lane)
            .for_words(step, [&](unsigned offset, uint32_t const* from, bool exists) {
              reinterpret_cast<uint32_t*>(&scales)[offset / 4] = exists ? *from : 0;
            });
      }

      for (int thread = 0; thread < 2 * kColumns; ++thread) {
        for (int depth = 0; depth < kDepth; depth += 64) {
          uint32_t left[4][4];
          decode<Decoder, Loader>(left, stage.data(), scales, thread / 128 * 64, thread % 128, depth,
                                  step * kDepth + depth);
          // PTX's figure of the register fragment of m64nNk16's matrix A.
          for (int i = 0; i < 32; ++i) {
            int const instruction = i / 8, element = i % 8;
            int const n = first + thread / 32 * 16 + thread % 32 / 4 + element / 2 % 2 * 8;
            int const k = step * kDepth + depth + 16 * instruction + element / 4 * 8 +
                          thread % 4 * 2 + element % 2;
            uint16_t const bits = left[instruction][element / 2] >> element % 2 * 16;
            if (n < kN && k < kK) weights[k * kN + n] = bits;
            // Past k a's zeros meet it, so it must be finite. The data's scales are below 2^6.
            if (n < kN && k >= kK && (bits & 0x7c00) == 0x7c00) __builtin_trap();
          }
        }
      }
    }
  }
  found.write(reinterpret_cast<char const*>(weights.data()), weights.size() * 2);
}

int main(int, char** paths) {
  std::ifstream given(paths[1], std::ios::binary);
  std::ofstream found(paths[2], std::ios::binary);
  run<Int4<Bf16, 128, false>, 2, 128, 1, 256, InOrder, 1>(given, found);
  run<Int4<F16, 32, false>, 2, 256, 1, 64, Halves, 1>(given, found);
  run<Int4<F16, 64, true>, 2, 128, 1, 64, Halves, 2>(given, found);
  run<Int4<Bf16, 128, true>, 2, 256, 1, 128, InOrder, 2>(given, found);
  run<E2m1<Bf16>, 2, 256, 1, 128, InOrder, 1>(given, found);
  run<E2m1<F16>, 2, 128, 1, 128, Halves, 2>(given, found);
  run<Bytes<Bf16, cutlass::float_e4m3_t>, 1, 256, 128, 128, Halves, 1>(given, found);
  run<Bytes<F16, cutlass::float_e5m2_t>, 1, 128, 128, 128, Halves, 2>(given, found);
  run<Bytes<Bf16, int8_t>, 1, 128, 1, 128, InOrder, 1>(given, found);
}
