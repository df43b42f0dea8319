// Which tile each block of a persistent SM90 kernel computes next.
//
// CUTLASS's own scheduler pads the problem to whole panels and computes the padding. This one follows
// tile_order.hpp, and also finds the tiles of a grouped product from offsets on the device.
#pragma once

#include <cutlass/gemm/kernel/tile_scheduler.hpp>

#include "launch.hpp"
#include "sizes.hpp"
#include "tile_order.hpp"

namespace evt::sm90 {

template <bool kGrouped>
struct PanelOrder {};

// The main loop must know where a cluster turns, and it does not know where groups end.
template <class ClusterShape, bool kGrouped>
using CoverOf = Cover<cute::size<0>(ClusterShape{}), cute::size<1>(ClusterShape{}),
                      cute::size<0>(ClusterShape{}) == 2 && cute::size(ClusterShape{}) == 2 && !kGrouped>;

template <class TileShape, class ClusterShape, bool kGrouped>
class Scheduler : public cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
  static constexpr int kTileRows = cute::size<0>(TileShape{});
  static constexpr int kTileColumns = cute::size<1>(TileShape{});
  static constexpr int kClusterM = cute::size<0>(ClusterShape{});
  using Clusters = CoverOf<ClusterShape, kGrouped>;

 public:
  static constexpr size_t kWorkspaceBytes = 0;

  struct Arguments {
    int batches;
    // A dense product's order is known ahead,
    cutlass::FastDivmod by_batch;
    TileOrder<Clusters> order;
    // and a group's is made from these.
    GroupedExtent extent;
    Panels panels;
  };
  using Params = Arguments;

  // The jobs of all clusters together, at most. A job is one tile for each block of a cluster.
  static int64_t count_jobs(Problem const& problem) {
    int64_t const jobs = cover(problem.m, problem.n).size();
    // Each group may end in a part of a cluster's rows.
    if (kGrouped) return jobs + cover(1, problem.n).size() * problem.l;
    return is_size(jobs) ? jobs * problem.l : jobs;
  }

  // Returns the kernel's arguments, and lowers `clusters` to those that have work.
  static Arguments arrange(Problem const& problem, Panels panels, int& clusters, void*) {
    clusters = cute::min(clusters, int(count_jobs(problem)));
    Clusters const all = cover(problem.m, problem.n);
    return {problem.l, int(all.size()), {all, panels}, {{problem.m, problem.n}, problem.offsets}, panels};
  }

  template <class Shape, class Given>
  static Given to_underlying_arguments(Shape, TileShape, ClusterShape,
                                       cutlass::KernelHardwareInfo const&, Given const& args, void*,
                                       uint32_t) {
    return args;
  }

  template <class Shape, class Accumulator, class... Rest>
  static size_t get_workspace_size(Rest const&...) {
    return 0;
  }

  CUTLASS_DEVICE explicit Scheduler(Params const& params) : Scheduler(params, own_cluster()) {}
  CUTLASS_DEVICE Scheduler(Params const& params, int position)
      : params_(params), position_(position) {}

  CUTLASS_DEVICE WorkTileInfo initial_work_tile_info(ClusterShape) { return get_current_work(); }

  CUTLASS_DEVICE void advance_to_next_work(uint32_t count = 1) {
    position_ += count * (gridDim.x / kClusterM);
  }

  CUTLASS_DEVICE WorkTileInfo get_current_work() {
    TileIndex const block{int(blockIdx.x % kClusterM), int(blockIdx.y)};
    if constexpr (kGrouped) {
      for (; group_ < params_.batches; ++group_) {
        int const first_row = params_.extent.end_of(group_ - 1);
        int const rows = max(params_.extent.end_of(group_) - first_row, 0);
        Clusters const own = cover(rows, params_.extent.columns);
        if (position_ < int(own.size())) {
          auto const [m, n] = TileOrder<Clusters, PlainDivisor>(own, params_.panels).at(position_, block);
          return {first_row + m * kTileRows, n, group_, true};
        }
        position_ -= int(own.size());
      }
      return WorkTileInfo::invalid_work_tile();
    } else {
      int const batch = params_.by_batch.div(position_);
      auto const [m, n] = params_.order.at(position_ - batch * params_.by_batch.divisor, block);
      return {m, n, batch, batch < params_.batches};
    }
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
  CUTLASS_HOST_DEVICE static Clusters cover(unsigned rows, unsigned columns) {
    return Clusters::of((rows + kTileRows - 1) / kTileRows, (columns + kTileColumns - 1) / kTileColumns);
  }

  Params const& params_;
  int position_;  // Among the jobs of all batch entries, or of this group and those after it.
  int group_ = 0;
};

}  // namespace evt::sm90

namespace cutlass::gemm::kernel::detail {

template <bool kGrouped, class TileShape, class ClusterShape, uint32_t kStages>
struct TileSchedulerSelector<evt::sm90::PanelOrder<kGrouped>, arch::Sm90, TileShape, ClusterShape,
                             kStages> {
  using Scheduler = evt::sm90::Scheduler<TileShape, ClusterShape, kGrouped>;
};

}  // namespace cutlass::gemm::kernel::detail
