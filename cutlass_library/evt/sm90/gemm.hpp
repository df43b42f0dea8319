// Launches evt's SM90 kernel.
#pragma once

#include "kernel.hpp"

namespace evt::sm90 {

// Code for plain sm_90 has no wgmma. The kernel is then empty, and the host knows it by its bounds.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <class Kernel>
__global__
    __launch_bounds__(Kernel::kThreads,
                      1) void gemm_kernel(__grid_constant__ typename Kernel::Params const params) {
  extern __shared__ __align__(1024) char shared_memory[];
  Kernel::run(params, *reinterpret_cast<typename Kernel::Shared*>(shared_memory));
}
#else
template <class Kernel>
__global__ __launch_bounds__(1) void gemm_kernel(__grid_constant__ typename Kernel::Params const) {}
#endif

template <class Kernel>
struct Gemm {
  using Tile = typename Kernel::Tile;
  using Cluster = typename Kernel::Cluster;
  using Arguments = typename Kernel::Epilogue::Arguments;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Shared);
  static_assert(kSharedBytes <= 227 * 1024, "a block has 227 KiB of shared memory");

  static size_t workspace_size(Problem const& problem) {
    bool const may_split = Kernel::Scheduler::kSplits && problem.k > Tile::kDepth;
    return may_split ? Kernel::Splitter::kWorkspaceBytes : 0;
  }

  static Status launch(Problem problem, Arguments const& epilogue, void* workspace,
                       cudaStream_t stream) {
    static PerDevice resident_clusters;
    int clusters = 0;
    EVT_TRY(resident_clusters.get(clusters, [](int, int& count) { return prepare(count); }));

    typename Kernel::Params params{};
    // With one row of clusters each part of b is read once, and need not push anything out of L2.
    // Likewise for a, with one column.
    bool const is_one_row = problem.l == 1 && problem.m <= Tile::kRows * Cluster::kDown;
    bool const is_one_column = problem.l == 1 && problem.n <= Tile::kColumns * Cluster::kAcross;
    params.a.eviction = is_one_column ? Eviction::kFirst : Eviction::kNormal;
    params.b.eviction = is_one_row ? Eviction::kFirst : Eviction::kNormal;
    params.has_depth = problem.k > 0;
    if (params.has_depth) {
      EVT_TRY(params.a.describe(problem.a, problem.m, problem));
      EVT_TRY(params.b.describe(problem.b, problem.n, problem));
    } else {
      problem.k = 1;  // A job has at least one step.
    }
    EVT_TRY(Kernel::Epilogue::describe(problem, epilogue, params.epilogue));
    EVT_TRY(params.schedule.arrange(problem, clusters, kCost, Kernel::A::kRowAlignment));
    params.splitter.places = static_cast<typename Kernel::Splitter::Place*>(workspace);
    return launch_kernel(gemm_kernel<Kernel>, grid_of(clusters), stream, params);
  }

 private:
  // A step is bound by the tensor cores, or by the 50 bytes or so that arrive in a cycle.
  static constexpr int kMultiplying = Tile::kRows * Tile::kColumns * Kernel::A::kInstructions / 128;
  static constexpr int kLoading = (Kernel::A::kStageBytes + Kernel::B::kStageBytes) / 50;
  static constexpr TileCost kCost{kMultiplying > kLoading ? kMultiplying : kLoading,
                                  Tile::kRows * Tile::kColumns};

  static Grid grid_of(int clusters) {
    return {unsigned(clusters * Cluster::kBlocks), Kernel::kThreads, kSharedBytes,
            Cluster::kBlocks};
  }

  // Once for each device. Counts the clusters that run at once, a block on each multiprocessor.
  static Status prepare(int& clusters) {
    EVT_TRY(require_major(9, 9, "a kernel for sm90 needs a card of compute capability 9.0"));
    cudaFuncAttributes attributes;
    EVT_TRY(check(cudaFuncGetAttributes(&attributes, gemm_kernel<Kernel>)));
    if (attributes.maxThreadsPerBlock < Kernel::kThreads) {
      return fail(kWrongDevice,
                  "the kernel was not compiled for sm_90a: give nvcc "
                  "-gencode=arch=compute_90a,code=sm_90a");
    }
    EVT_TRY(allow_shared_memory(gemm_kernel<Kernel>, kSharedBytes));
    LaunchConfig config(grid_of(1), nullptr);
    config.set_cluster(Cluster::kBlocks);
    int multiprocessors = 0;
    EVT_TRY(check(cudaOccupancyMaxActiveClusters(&clusters, gemm_kernel<Kernel>, &config)));
    EVT_TRY(device_attribute<cudaDevAttrMultiProcessorCount>(multiprocessors));
    clusters =
        least(clusters, least(multiprocessors, Kernel::Splitter::kMaxBlocks) / Cluster::kBlocks);
    return clusters > 0 ? kSuccess : fail(kWrongDevice, "the card has no room for one cluster");
  }
};

}  // namespace evt::sm90
