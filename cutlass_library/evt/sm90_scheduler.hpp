// Which tile each block of a persistent SM90 kernel computes next.
//
// Clusters walk down panels that are a few tiles wide, so that those at work at one time share
// rows of a and columns of b in L2. CUTLASS's own scheduler pads the problem to whole panels and
// computes the padding; this one narrows the last panel. It also finds the tiles of a grouped
// product from offsets on the device.
#pragma once

#include <cutlass/gemm/kernel/tile_scheduler.hpp>

#include "sizes.hpp"

namespace evt::sm90 {

template <bool kGrouped>
struct PanelOrder {};

template <class TileShape, class ClusterShape, bool kGrouped>
class Scheduler : public cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
  static constexpr int kTileRows = cute::size<0>(TileShape{});
  static constexpr int kClusterM = cute::size<0>(ClusterShape{});
  static constexpr int kClusterN = cute::size<1>(ClusterShape{});

 public:
  // The rows and columns of the product that one cluster computes at a time.
  static constexpr int kRows = kTileRows * kClusterM;
  static constexpr int kColumns = cute::size<1>(TileShape{}) * kClusterN;

  static constexpr size_t kWorkspaceBytes = 0;

  struct Arguments {
    GroupedExtent extent;
    int batches;
    int panel;     // In clusters.
    bool along_n;  // Whether panels run along n, and so are `panel` clusters of rows high.
  };
  using Params = Arguments;

  // Returns the kernel's arguments, and lowers `clusters` to those that have work.
  static Arguments arrange(Arguments const& order, int tiles, int& clusters, int, void*) {
    clusters = cute::min(clusters, tiles);
    return order;
  }

  template <class Problem, class Given>
  static Given to_underlying_arguments(Problem, TileShape, ClusterShape,
                                       cutlass::KernelHardwareInfo const&, Given const& args, void*,
                                       uint32_t) {
    return args;
  }

  template <class Problem, class Accumulator, class... Rest>
  static size_t get_workspace_size(Rest const&...) {
    return 0;
  }

  CUTLASS_DEVICE explicit Scheduler(Params const& params) : Scheduler(params, own_cluster()) {}
  CUTLASS_DEVICE Scheduler(Params const& params, unsigned position)
      : params_(params), position_(position) {}

  CUTLASS_DEVICE WorkTileInfo initial_work_tile_info(ClusterShape) { return get_current_work(); }

  CUTLASS_DEVICE void advance_to_next_work(uint32_t count = 1) {
    position_ += count * (gridDim.x / kClusterM);
  }

  CUTLASS_DEVICE WorkTileInfo get_current_work() {
    unsigned const across = (params_.extent.columns + kColumns - 1) / kColumns;
    int first_row = 0;
    unsigned down = (params_.extent.rows + kRows - 1) / kRows;
    if constexpr (kGrouped) {
      for (; batch_ < params_.batches; ++batch_, position_ -= down * across) {
        first_row = params_.extent.end_of(batch_ - 1);
        down = (max(params_.extent.end_of(batch_) - first_row, 0) + kRows - 1) / kRows;
        if (position_ < down * across) break;
      }
    } else if (position_ >= down * across) {
      batch_ += position_ / (down * across);
      position_ %= down * across;
    }
    if (batch_ >= params_.batches) return WorkTileInfo::invalid_work_tile();

    unsigned const length = params_.along_n ? across : down;
    unsigned const panel = position_ / (params_.panel * length);
    unsigned const first = panel * params_.panel, within = position_ - first * length;
    unsigned const width = min(params_.panel, int((params_.along_n ? down : across) - first));
    // Every other panel runs backwards, and so starts with what is still in L2.
    unsigned const along = panel % 2 ? length - 1 - within / width : within / width;
    unsigned const beside = first + within % width;
    int const m = (params_.along_n ? beside : along) * kClusterM + blockIdx.x % kClusterM;
    int const n = (params_.along_n ? along : beside) * kClusterN + blockIdx.y;
    return {kGrouped ? first_row + m * kTileRows : m, n, batch_, true};
  }

  template <class... Unused>
  CUTLASS_DEVICE auto fetch_next_work(WorkTileInfo, Unused&&...) {
    advance_to_next_work();
    return cute::make_tuple(get_current_work(), true);
  }

  // Only of use to kernels that signal their dependents late, which evt's do not.
  CUTLASS_DEVICE bool is_last_tile(WorkTileInfo&, uint32_t = 1) const { return false; }

  // Each tile is computed whole, by one block.
  CUTLASS_DEVICE static bool compute_epilogue(WorkTileInfo const&, Params const&) { return true; }
  CUTLASS_DEVICE static bool requires_separate_reduction(Params const&) { return false; }
  template <class Accumulators>
  CUTLASS_DEVICE static void fixup(Params const&, WorkTileInfo&, Accumulators&, uint32_t, uint32_t) {}

 protected:
  CUTLASS_DEVICE static unsigned own_cluster() { return blockIdx.x / kClusterM; }

 private:
  Params const& params_;
  unsigned position_;  // Among the clusters' tiles of this batch entry or group.
  int batch_ = 0;
};

}  // namespace evt::sm90

namespace cutlass::gemm::kernel::detail {

template <bool kGrouped, class TileShape, class ClusterShape, uint32_t kStages>
struct TileSchedulerSelector<evt::sm90::PanelOrder<kGrouped>, arch::Sm90, TileShape, ClusterShape,
                             kStages> {
  using Scheduler = evt::sm90::Scheduler<TileShape, ClusterShape, kGrouped>;
};

}  // namespace cutlass::gemm::kernel::detail
