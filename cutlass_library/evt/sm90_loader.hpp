// Brings the tiles of a or b into the stages of an SM90 main loop.
//
// TMA writes the zeros past an operand's last row more slowly than it loads rows. So boxes that lie
// wholly there are skipped, and where rows run along k, the last box has the height of what is left.
// The rest of a stage then holds anything, and so do its sums, which are padding. Past the end of k,
// TMA's zeros are needed, and are kept.
#pragma once

#include "launch.hpp"
#include "sm90_tensor_map.hpp"
#include "sm90_tiling.hpp"

namespace evt::sm90 {

// The blocks of a cluster that need the same tile. Each loads one part of it for all of them, as
// far as there are parts.
template <int kCount>
struct Sharers {
  int own_part;
  uint16_t ranks;  // A bit for each.
};

// "Rows" are a's rows or b's columns. A tile has `kRows` of them, and is loaded in `kParts` parts.
// With `kFromAnyRow` it need not start at a multiple of that, so the last box cannot be fitted.
template <class Element, class Stride, int kRows, int kDepth, int kParts, bool kFromAnyRow = false>
class Loader {
  static constexpr bool kIsKMajor = std::is_same_v<Stride, KMajor>;
  static constexpr bool kIsFloat = std::is_same_v<Element, float>;
  static constexpr bool kFitsLastBox = kIsKMajor && !kFromAnyRow;

 public:
  using Mma = std::conditional_t<kIsFloat, cutlass::tfloat32_t, Element>;
  static constexpr auto kMajor = kIsKMajor ? cute::GMMA::Major::K : cute::GMMA::Major::MN;
  using SmemAtom = decltype(cutlass::gemm::collective::detail::ss_smem_selector<
                            kMajor, Mma, cute::Int<kRows>, cute::Int<kDepth>>());

  // A stage is a row of strips, each as wide as the swizzle. A part has one box in each strip.
  static constexpr int kWidth = cute::size<kIsKMajor ? 1 : 0>(SmemAtom{});
  static constexpr int kStrips = (kIsKMajor ? kDepth : kRows) / kWidth;
  static constexpr int kHeight = (kIsKMajor ? kRows : kDepth) / kParts;
  static_assert(kHeight % 8 == 0, "a box must start where the swizzle's pattern does");

  // What a block loads of one tile. Whatever does not change along k is worked out ahead, since one
  // thread has to keep up with the main loop.
  template <int kSharers>
  class Boxes {
    static constexpr int kOwnParts = kSharers > 1 ? 1 : kParts;

   public:
    CUTLASS_DEVICE Boxes(Loader const& loader, int row, int l, Sharers<kSharers> sharers)
        : hint_(loader.hint_), row_(row), l_(l), left_(loader.rows_ - row), sharers_(sharers) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kOwnParts; ++i) {
        bool const is_last = kFitsLastBox && left_ < (sharers.own_part + i + 1) * kHeight;
        maps_[i] = is_last ? &loader.last_ : &loader.whole_;
      }
    }

    // How much of each stage no block loads.
    CUTLASS_DEVICE unsigned skipped_bytes() const {
      constexpr int kUnit = kFitsLastBox ? 1 : kIsKMajor ? kHeight : kWidth;
      unsigned const past = kRows - min(max(left_, 0), kRows);
      return past / kUnit * kUnit * kDepth * sizeof(Element);
    }

    CUTLASS_DEVICE void load(int k, Mma* stages, int stage, uint64_t* barrier) const {
      if (kSharers > kParts && sharers_.own_part >= kParts) return;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kOwnParts; ++i) {
        int const down = (sharers_.own_part + i) * kHeight;
        CUTLASS_PRAGMA_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          if ((kIsKMajor ? down : strip * kWidth) >= left_) break;
          int const x = (kIsKMajor ? k : row_) + strip * kWidth, y = (kIsKMajor ? row_ : k) + down;
          Mma* const box = stages + stage * kRows * kDepth + (strip * kParts * kHeight + down) * kWidth;
          if constexpr (kSharers > 1) {
            cute::SM90_TMA_LOAD_MULTICAST_3D::copy(maps_[i], barrier, sharers_.ranks, hint_, box, x, y, l_);
          } else {
            cute::SM90_TMA_LOAD_3D::copy(maps_[i], barrier, hint_, box, x, y, l_);
          }
        }
      }
    }

   private:
    uint64_t const& hint_;
    cute::TmaDescriptor const* maps_[kOwnParts];
    int row_, l_, left_;
    Sharers<kSharers> sharers_;
  };

  Loader() = default;
  Loader(Operand const& operand, int rows, Problem const& problem, bool is_read_once) : rows_(rows) {
    using Hint = cute::TMA::CacheHintSm90;
    hint_ = uint64_t(is_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    // TMA rounds floats to TF32, and copies the bits of all other types.
    using Copied = std::conditional_t<kIsFloat, Mma, cute::uint_byte_t<sizeof(Element)>>;
    TensorMap<Copied, 3, kWidth * sizeof(Element)> map{
        {{kIsKMajor ? problem.k : rows, 1, kWidth},
         {kIsKMajor ? rows : problem.k, operand.stride, kHeight},
         {problem.l, operand.batch_stride, 1}}};
    last_ = whole_ = map.encode(operand.data);
    if (kFitsLastBox && rows % kHeight) {
      map.modes[1].box = rows % kHeight;
      last_ = map.encode(operand.data);
    }
  }

  void skip_nothing() { rows_ = INT32_MAX; }

  CUTLASS_DEVICE void prefetch() const {
    cute::prefetch_tma_descriptor(&whole_);
    if (kFitsLastBox && rows_ % kHeight) cute::prefetch_tma_descriptor(&last_);
  }

  template <int kSharers>
  CUTLASS_DEVICE Boxes<kSharers> boxes(int row, int l, Sharers<kSharers> sharers) const {
    return {*this, row, l, sharers};
  }

 private:
  cute::TmaDescriptor whole_, last_;
  uint64_t hint_;  // For L2.
  int rows_;
};

}  // namespace evt::sm90
