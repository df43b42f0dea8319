// A warp group's view of the main loop's stages, for the multiplier.
#pragma once

#include "stage.hpp"

namespace evt::sm90 {

template <class A, class B>
constexpr bool kEitherHasScales =
    !std::is_same_v<typename A::Scales, NoScales> || !std::is_same_v<typename B::Scales, NoScales>;

// `Shared` has the arrays `a`, `b`, `a_scales` and `b_scales`, with an entry for each stage.
template <class Tile, class A, class B, class Shared>
class Operands {
 public:
  using Left = std::conditional_t<Tile::kIsSwapped, B, A>;
  using Right = std::conditional_t<Tile::kIsSwapped, A, B>;
  static constexpr int kInstructions = A::kInstructions;  // Along a stage's depth.
  static constexpr bool kHasScales = kEitherHasScales<A, B>;

  // `part` is the warp group's half of a cooperative tile.
  CUTLASS_DEVICE Operands(Shared const& shared, int part)
      : shared_(shared),
        first_(part * Tile::kBands * 64),
        left_(shared_address(left_stage(0)) + Left::row_offset(first_)),
        right_(shared_address(Tile::kIsSwapped ? shared.a[0] : shared.b[0])) {}

  // The descriptors for the i-th instruction along k.
  CUTLASS_DEVICE uint64_t left(unsigned stage, int band, int i) const {
    return Left::descriptor(left_, stage, band * 64, i);
  }
  CUTLASS_DEVICE uint64_t right(unsigned stage, int i, int first = 0) const {
    return Right::descriptor(right_, stage, first, i);
  }

  // The first of a band's 64 rows of the left operand.
  CUTLASS_DEVICE unsigned first_of(int band) const { return first_ + band * 64; }

  CUTLASS_DEVICE char const* left_stage(unsigned stage) const {
    return Tile::kIsSwapped ? shared_.b[stage] : shared_.a[stage];
  }
  CUTLASS_DEVICE auto const& left_scales(unsigned stage) const {
    return scales<Tile::kIsSwapped>(stage);
  }
  CUTLASS_DEVICE auto const& right_scales(unsigned stage) const {
    return scales<!Tile::kIsSwapped>(stage);
  }

 private:
  template <bool kOfB>
  CUTLASS_DEVICE auto const& scales(unsigned stage) const {
    if constexpr (kOfB) {
      return shared_.b_scales[stage];
    } else {
      return shared_.a_scales[stage];
    }
  }

  Shared const& shared_;
  int first_;
  unsigned left_, right_;
};

}  // namespace evt::sm90
