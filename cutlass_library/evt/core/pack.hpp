// Turns a checkpoint's 4-bit weights into the layout that a kernel reads, on the host. It gives the
// same bytes as `evt.packed`; evt/ir/packing.py describes them.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string_view>
#include <vector>

#include "launch.hpp"

namespace evt {

enum class Code { INT4, INT4_WITH_ZERO, E2M1 };

// What the kernel was generated for.
struct Packing {
  Code code;
  int group;
  bool is_reordered;
};

// One matrix, in a format's own row-major tensors.
struct Checkpoint {
  std::string_view format;
  int64_t n, k, group;
  void const *codes, *scales, *zeros;
  int32_t const* group_indices;

  bool is_awq = format == "awq", is_mxfp4 = format == "mxfp4", is_gptq_v1 = format == "gptq";
  bool is_gptq = is_gptq_v1 || format == "gptq_v2";
  bool has_n_first = is_mxfp4 || format == "compressed-tensors";

  int64_t groups() const { return ceil_div(k, group); }

  uint32_t code(int64_t step, int64_t column) const {
    if (is_awq) return nibble(read<uint32_t>(codes, step * ceil_div(n, 8) + column / 8), column);
    int64_t const word = has_n_first ? column * (k / 8) + step / 8 : step / 8 * n + column;
    return nibble(read<uint32_t>(codes, word), step);
  }

  uint32_t scale(int64_t own_group, int64_t column) const {
    int64_t const place = has_n_first ? column * groups() + own_group : own_group * n + column;
    return is_mxfp4 ? read<uint8_t>(scales, place) : read<uint16_t>(scales, place);
  }

  uint32_t zero(int64_t own_group, int64_t column) const {
    if (!zeros) return 8;
    int64_t const word =
        has_n_first ? column / 8 * groups() + own_group : own_group * ceil_div(n, 8) + column / 8;
    return nibble(read<uint32_t>(zeros, word) + (is_gptq_v1 ? 0x11111111 : 0), column);
  }

  bool are_all_zeros(uint32_t value) const {
    for (int64_t i = 0; i < groups() * n; ++i) {
      if (zero(i / n, i % n) != value) return false;
    }
    return true;
  }

  // Of the element that has this index along the packed axis.
  uint32_t nibble(uint32_t word, uint64_t index) const {
    return word >> 4 * (is_awq ? index % 8 / 2 + index % 2 * 4 : index % 8) & 15;
  }

  // A tensor in a mapped file may start at any byte.
  template <class T>
  static T read(void const* data, int64_t index) {
    T value;
    std::memcpy(&value, static_cast<char const*>(data) + index * sizeof value, sizeof value);
    return value;
  }
};

inline Status check_checkpoint(Checkpoint const& from, Packing const& to) {
  EVT_REQUIRE(from.is_awq || from.is_gptq || from.has_n_first,
              "the format must be awq, gptq, gptq_v2, compressed-tensors or mxfp4");
  EVT_REQUIRE(from.is_mxfp4 == (to.code == Code::E2M1),
              "mxfp4 weights and integer weights need different kernels");
  EVT_REQUIRE(is_size(from.n), "n is out of range");
  EVT_REQUIRE(is_size(from.k) && from.k > 0 && from.k % 32 == 0,
              "k must be a positive multiple of 32");
  EVT_REQUIRE(is_size(from.group) && from.group > 0 &&
                  (from.group >= from.k || from.group % to.group == 0),
              "group must be a multiple of the kernel's, or k for a whole row");
  EVT_REQUIRE(!from.is_mxfp4 || (from.group == 32 && !from.zeros && !from.group_indices),
              "mxfp4 has groups of 32, and neither zeros nor group_indices");
  EVT_REQUIRE(from.codes && from.scales, "codes and scales must not be null");
  EVT_REQUIRE(from.zeros || from.has_n_first, "awq and gptq need zeros");
  EVT_REQUIRE(!from.is_gptq || from.n == 0 || !from.are_all_zeros(from.is_gptq_v1 ? 9 : 7),
              "every zero point is off by one; these are weights of the other version of gptq");
  EVT_REQUIRE(to.code != Code::INT4 || from.are_all_zeros(8),
              "these weights have zero points, but the kernel is for symmetric ones");
  return kSuccess;
}

// The steps along k, group by group.
inline Status sort_steps(Checkpoint const& from, std::vector<int32_t>& steps) {
  steps.resize(from.k);
  std::iota(steps.begin(), steps.end(), 0);
  if (!from.group_indices) return kSuccess;
  auto const group_of = [&](int32_t step) { return from.read<int32_t>(from.group_indices, step); };
  // compressed-tensors fills them with -1 until a calibration sets them.
  auto const is_unset = [&](int32_t step) { return group_of(step) == -1; };
  if (from.has_n_first && std::all_of(steps.begin(), steps.end(), is_unset)) return kSuccess;
  std::stable_sort(steps.begin(), steps.end(),
                   [&](int32_t x, int32_t y) { return group_of(x) < group_of(y); });
  for (int64_t i = 0; i < from.k; ++i) {
    EVT_REQUIRE(group_of(steps[i]) == i / from.group,
                "group_indices must give each group as many inputs as `group` says");
  }
  return kSuccess;
}

inline void pack_codes(Checkpoint const& from, std::vector<int32_t> const& steps, char* codes) {
  constexpr int kColumns = 32;  // At a time, so that both sides stay in the cache.
  for (int64_t first = 0; first < from.n; first += kColumns) {
    for (int64_t run = 0; run < from.k; run += 32) {
      for (int64_t column = first; column < std::min(first + kColumns, from.n); ++column) {
        uint32_t words[4] = {};
        for (unsigned i = 0; i < 32; ++i) {
          words[i % 8 / 2] |= from.code(steps[run + i], column) << 4 * (i / 8 + i % 2 * 4);
        }
        std::memcpy(codes + (column * from.k + run) / 2, words, sizeof words);
      }
    }
  }
}

inline void pack_scales(Checkpoint const& from, Packing const& to, char* scales) {
  int const count = to.code == Code::E2M1 ? 4 : to.code == Code::INT4 ? 2 : 1;
  for (int64_t first = 0; first < from.k; first += count * to.group) {
    for (int64_t column = 0; column < from.n; ++column, scales += 4) {
      uint32_t word = count == 1 ? from.zero(first / from.group, column) << 16 : 0;
      for (int i = 0; i < count && first + i * to.group < from.k; ++i) {
        word |= from.scale((first + i * to.group) / from.group, column) << 32 / count * i;
      }
      std::memcpy(scales, &word, sizeof word);
    }
  }
}

inline Status pack(Checkpoint const& from, Packing const& to, void* codes, void* scales,
                   void* order) {
  EVT_TRY(check_checkpoint(from, to));
  EVT_REQUIRE(codes && scales && (order || !to.is_reordered), "a result's address is null");
  std::vector<int32_t> steps;
  EVT_TRY(sort_steps(from, steps));
  EVT_REQUIRE(to.is_reordered || std::is_sorted(steps.begin(), steps.end()),
              "group_indices reorder k, but the kernel was generated without them");
  pack_codes(from, steps, static_cast<char*>(codes));
  pack_scales(from, to, static_cast<char*>(scales));
  if (to.is_reordered) std::memcpy(order, steps.data(), sizeof(int32_t) * from.k);
  return kSuccess;
}

}  // namespace evt
