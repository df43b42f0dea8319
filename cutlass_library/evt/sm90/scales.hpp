// Brings an operand's scales into the stages, beside its values.
//
// A copying warp moves them word by word. So they may have any strides, and follow rows that are
// gathered or that come in runs, which TMA could not.
#pragma once

#include "stage.hpp"

namespace evt::sm90 {

// A word serves `kBlockRows` rows of the operand, for `kBlockDepth` steps along k. A stage is `kDepth`
// deep, and each aligned `kUnit` of its rows lie in one block. What is outside the operand reads 0.
template <class Loader, int kDepth, int kBlockRows, int kBlockDepth, int kUnit_>
class WithScales : public Loader {
  static constexpr int kCount = Loader::kStageRows / kUnit_;
  static constexpr int kBlocks = kDepth > kBlockDepth ? kDepth / kBlockDepth : 1;
  static_assert(kUnit_ == 1 || kUnit_ % 8 == 0);

  struct Part {
    uint32_t const* data;
    int64_t row_stride, batch_stride;
    int depth_stride;
  };

 public:
  struct Scales {
    static constexpr int kUnit = kUnit_;

    alignas(8) uint32_t words[kBlocks][kCount];

    // Of the row `eights + rest`, where 8 divides the first and not the second.
    CUTLASS_DEVICE float factor(int block, unsigned eights, unsigned rest) const {
      return __uint_as_float(words[block][kUnit == 1 ? eights + rest : eights / kUnit]);
    }
  };

  // What one lane copies, whatever the step.
  class Share {
   public:
    CUTLASS_HOST_DEVICE Share(WithScales const& loader, int first, int l, unsigned lane)
        : blocks_(loader.blocks_), lane_(lane) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kEach; ++i) {
        Source const source = loader.source(first, (32 * i + lane) % kCount * kUnit_);
        Part const& part = loader.parts_[Loader::kPartCount > 1 ? source.part : 0];
        from_[i] = source.row < 0 ? nullptr
                                  : part.data + l * part.batch_stride +
                                        unsigned(source.row) / kBlockRows * part.row_stride;
        strides_[i] = part.depth_stride;
      }
    }

    // Calls `copy(offset in Scales, address, whether there is such a word)`.
#pragma nv_exec_check_disable
    template <class Copy>
    CUTLASS_HOST_DEVICE void for_words(unsigned step, Copy const& copy) const {
      CUTLASS_PRAGMA_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        int const deep = step * kDepth / kBlockDepth + block;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kEach; ++i) {
          if (32 * i + lane_ >= kCount) break;
          copy(4 * (block * kCount + 32 * i + lane_), from_[i] + int64_t{deep} * strides_[i],
               from_[i] && deep < blocks_);
        }
      }
    }

   private:
    static constexpr int kEach = (kCount + 31) / 32;

    uint32_t const* from_[kEach];
    int strides_[kEach], blocks_;
    unsigned lane_;
  };

  class Copier {
   public:
    CUTLASS_DEVICE Copier(WithScales const& loader, Chore const& chore)
        : values_(loader, chore),
          share_(loader, chore.first, chore.l, threadIdx.x % 32),
          has_share_(chore.warp == chore.warps - 1) {}

    CUTLASS_DEVICE void copy(int step, unsigned stage, unsigned scales) const {
      if (has_share_) {
        share_.for_words(step, [&](unsigned offset, uint32_t const* from, bool exists) {
          copy_async<4>(scales + offset, from, exists);
        });
      }
      values_.copy(step, stage, scales);
    }

   private:
    typename Loader::Copier values_;
    Share share_;
    bool has_share_;
  };

  Status describe(Operand const& operand, int rows, Problem const& problem) {
    EVT_TRY(describe_scales(operand, problem));
    return Loader::describe(operand, rows, problem);
  }

  Status describe_scales(Operand const& whole, Problem const& problem) {
    blocks_ = int(ceil_div(problem.k, kBlockDepth));
    for (int i = 0; i < Loader::kPartCount; ++i) {
      auto const scales = (Loader::kPartCount > 1 ? problem.parts[i].operand : whole).scales;
      EVT_REQUIRE(scales.depth_stride == int(scales.depth_stride),
                  "the stride of scales along k must be below 2^31");
      parts_[i] = {static_cast<uint32_t const*>(scales.data), scales.line_stride,
                   scales.batch_stride, int(scales.depth_stride)};
    }
    return kSuccess;
  }

 private:
  Part parts_[Loader::kPartCount];
  int blocks_;  // Along k.
};

}  // namespace evt::sm90
