// A scheduler for the cooperative kernel that splits the last tiles along k, as shares.hpp says.
//
// Each warp hands its sums to the same warp of the tile's owner, which adds them in a fixed order
// and runs the epilogue. An owner waits only for clusters that were launched before it.
#pragma once

#include <cstring>
#include <cuda/atomic>

#include "shares.hpp"
#include "sm90_scheduler.hpp"

namespace evt::sm90 {

struct StreamK {};

// One warp's place in the workspace.
template <int kSums>
struct alignas(128) Handover {
  // The workspace is not cleared, which would take a kernel of its own. The reader takes this mark
  // away again, so other contents of the memory can pass for it only by a chance of 2^-64.
  static constexpr uint64_t kReady = 0x9d3f6b1ca4e87257;
  using Mark = cuda::atomic_ref<uint64_t, cuda::thread_scope_device>;

  uint4 runs[kSums / 4][32];
  uint64_t mark;

  template <class Sums>
  CUTLASS_DEVICE void give(Sums const& sums, int lane) {
    auto const own = cute::recast<uint4 const>(sums);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSums / 4; ++i) __stcg(&runs[i][lane], own(i));
    __syncwarp();
    if (lane == 0) Mark(mark).store(kReady, cuda::memory_order_release);
  }

  template <class Sums>
  CUTLASS_DEVICE void add_to(Sums& sums, int lane) {
    while (Mark(mark).load(cuda::memory_order_acquire) != kReady) {}
    __syncwarp();
    if (lane == 0) Mark(mark).store(0, cuda::memory_order_relaxed);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSums / 4; ++i) {
      uint4 const run = __ldcg(&runs[i][lane]);
      typename Sums::value_type values[4];
      memcpy(values, &run, sizeof(run));
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 4; ++j) sums(4 * i + j) += values[j];
      if (i % 16 == 15) __syncwarp();  // With more loads in flight, registers would spill.
    }
  }
};

template <class TileShape, class ClusterShape>
class StreamKScheduler : public Scheduler<TileShape, ClusterShape, /*kGrouped=*/false> {
  using Whole = Scheduler<TileShape, ClusterShape, false>;
  static constexpr int kClusterM = cute::size<0>(ClusterShape{});
  static constexpr int kClusterBlocks = cute::size(ClusterShape{});
  static constexpr int kWarps = 8;
  static constexpr int kMaxBlocks = 144;  // No Hopper chip has more multiprocessors.
  using Place = Handover<cute::size<0>(TileShape{}) * cute::size<1>(TileShape{}) / kWarps / 32>;

 public:
  // The same for every shape, so that it can be asked for without a card.
  static constexpr size_t kWorkspaceBytes = sizeof(Place) * kWarps * kMaxBlocks;

  struct Arguments {
    typename Whole::Arguments order;
    Shares shares;
    Place* places;
  };
  using Params = Arguments;

  struct WorkTileInfo : Whole::WorkTileInfo {
    int start = 0, count = 0;

    CUTLASS_DEVICE bool is_valid() const { return count > 0; }
  };

  static Arguments arrange(Problem const& problem, Panels panels, int& clusters, void* workspace) {
    int const depth = cute::ceil_div(problem.k, int(cute::size<2>(TileShape{})));
    Shares const shares = Shares::of(unsigned(Whole::count_jobs(problem)),
                                     cute::min(clusters, kMaxBlocks / kClusterBlocks), depth);
    auto const order = Whole::arrange(problem, panels, clusters, nullptr);
    clusters = shares.clusters;
    return {order, shares, static_cast<Place*>(workspace)};
  }

  CUTLASS_DEVICE explicit StreamKScheduler(Params const& params)
      : Whole(params.order), params_(params) {}

  CUTLASS_DEVICE WorkTileInfo initial_work_tile_info(ClusterShape) { return work(); }

  template <class... Unused>
  CUTLASS_DEVICE auto fetch_next_work(WorkTileInfo, Unused&&...) {
    ++round_;
    return cute::make_tuple(work(), true);
  }

  template <class... Unused>
  CUTLASS_DEVICE static int get_work_k_tile_count(WorkTileInfo const& work, Unused const&...) {
    return work.count;
  }
  CUTLASS_DEVICE static int get_work_k_tile_start(WorkTileInfo const& work) { return work.start; }
  CUTLASS_DEVICE static bool requires_separate_reduction(Params const&) { return false; }

  CUTLASS_DEVICE static bool compute_epilogue(WorkTileInfo const& work, Params const& params) {
    return work.start + work.count == params.shares.depth;
  }

  template <class Sums>
  CUTLASS_DEVICE static void fixup(Params const& params, WorkTileInfo const& work, Sums& sums,
                                   uint32_t, uint32_t) {
    int const block = blockIdx.x % kClusterM + blockIdx.y * kClusterM;
    int const warp = threadIdx.x / 32 % kWarps, lane = threadIdx.x % 32;
    auto const place_of = [&](int cluster) -> Place& {
      return params.places[(cluster * kClusterBlocks + block) * kWarps + warp];
    };
    if (!compute_epilogue(work, params)) return place_of(own_cluster()).give(sums, lane);
    params.shares.for_helpers(own_cluster(), work.start,
                              [&](int helper) { place_of(helper).add_to(sums, lane); });
  }

 private:
  using Whole::own_cluster;

  CUTLASS_DEVICE WorkTileInfo work() const {
    Piece const piece = params_.shares.piece(own_cluster(), round_);
    return {Whole(params_.order, piece.tile).get_current_work(), piece.start, piece.count};
  }

  Params const& params_;
  int round_ = 0;
};

}  // namespace evt::sm90

namespace cutlass::gemm::kernel::detail {

template <class TileShape, class ClusterShape, uint32_t kStages>
struct TileSchedulerSelector<evt::sm90::StreamK, arch::Sm90, TileShape, ClusterShape, kStages> {
  using Scheduler = evt::sm90::StreamKScheduler<TileShape, ClusterShape>;
};

}  // namespace cutlass::gemm::kernel::detail
