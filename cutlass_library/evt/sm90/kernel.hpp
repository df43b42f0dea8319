// evt's SM90 kernel. Each block stays on its multiprocessor, and works through the jobs that the
// scheduler gives it. Its warps have these roles:
//
//   warp 0           loads the tiles of a and b into the main loop's stages
//   warps 1 and 2    load what the epilogue reads, each for one of the multiplying warp groups
//   warp 3           copies into the stages what TMA cannot: scales, and gathered rows. Warp 2
//                    helps to gather if the epilogue loads nothing
//   warps 4 to 11    are those two warp groups: they multiply, and run the epilogue on their sums
#pragma once

#include "epilogue.hpp"
#include "multiply.hpp"
#include "operands.hpp"
#include "pipeline.hpp"
#include "scheduler.hpp"
#include "stream_k.hpp"

namespace evt::sm90 {

template <class Tile_, int kStages, class A_, class B_, class Multiplier, class Scheduler_,
          class Epilogue_>
struct Kernel {
  using Tile = Tile_;
  using A = A_;
  using B = B_;
  using Scheduler = Scheduler_;
  using Epilogue = Epilogue_;
  using Cluster = typename Scheduler::Cluster;
  using Sum = typename Multiplier::Sum;
  using Splitter = StreamK<Tile, Cluster, Sum>;
  static constexpr int kThreads = 384;
  static_assert(!Scheduler::kIsGrouped || Epilogue::kRowAlignment == A::kRowAlignment,
                "the Tiling must know where a group's tiles start");

  struct Params {
    A a;
    B b;
    typename Epilogue::Params epilogue;
    typename Scheduler::Params schedule;
    Splitter splitter;
    bool has_depth;  // With k = 0, a and b are not described, and the stages hold zeros.
  };

  struct Shared {
    alignas(1024) char a[kStages][A::kStageBytes];
    alignas(1024) char b[kStages][B::kStageBytes];
    typename Epilogue::Buffers buffers[2];
    Pipeline<kStages, Cluster::kBlocks, /*kFences=*/A::kGathers,
             /*kAllArrive=*/kIsRacechecked && kEitherHasScales<A, B>>
        operands;
    typename Epilogue::Loads loads[2];
    Barrier turns[2];  // In pingpong, when each warp group may start its next main loop.
    typename A::Scales a_scales[kStages];
    typename B::Scales b_scales[kStages];
  };

  CUTLASS_DEVICE static void run(Params const& params, Shared& shared) {
    int const warp = own_warp();
    if (warp == 1) {
      shared.operands.initialise(kProducers, 4 * Tile::kWarpGroups);
    }
    if (warp == 2 || warp == 3) {
      Epilogue::initialise(shared.loads[warp - 2]);
      if (is_elected()) shared.turns[warp - 2].initialise(4);
    }
    if (warp == 4 && is_elected()) Epilogue::prefetch(params.epilogue);
    if (!params.has_depth) clear_stages(shared);

    // What needs no data is done while the kernel before still runs.
    if (Scheduler::kIsGrouped) await_earlier_kernels();
    Scheduler scheduler(params.schedule);
    Job const first = scheduler.next();
    if (warp == 0 && params.has_depth && is_elected()) {
      feed_of_a(params, first).prefetch(first.first_step, first.steps);
      feed_of_b(params, first).prefetch(first.first_step, first.steps);
    }
    publish_barriers<Cluster::kBlocks>();
    await_earlier_kernels();
    admit_next_kernel();

    if (warp < 4) {
      if constexpr (kMovesRegisters) keep_registers<40>();
      if (warp == 0) {
        if (!params.has_depth) {
          pass_stages(shared, scheduler, first);
        } else if (Scheduler::kIsGrouped || is_elected()) {
          load_operands(params, shared, scheduler, first);
        }
      } else if (warp <= 2 && Epilogue::kLoads) {
        load_for_epilogue(params, shared, scheduler, first, warp - 1);
      } else if (3 - warp < kCopiers && params.has_depth) {
        copy_operands(params, shared, scheduler, first, kCopiers > 1 ? 3 - warp : 0);
      }
    } else {
      if constexpr (kMovesRegisters) take_registers<232>();
      compute(params, shared, scheduler, first, warp / 4 - 1);
    }
  }

 private:
  // A block that does not claim all registers leaves room for a finisher to start beside it.
  static constexpr bool kMovesRegisters =
      (Tile::kBands + Multiplier::kScratchBands) * Tile::kWidth / 2 > 32 || Multiplier::kDecodes;

  using Operands = sm90::Operands<Tile, A, B, Shared>;
  static constexpr int kCopiers = A::kGathers ? 1 + !Epilogue::kLoads : Operands::kHasScales;
  static constexpr int kProducers = 1 + 32 * kCopiers;  // Threads.

  using Position = sm90::Position<kStages>;

  CUTLASS_DEVICE static void load_operands(Params const& params, Shared& shared,
                                           Scheduler& scheduler, Job job) {
    // One thread loads. The others are here only for a scheduler that needs a whole warp.
    auto const is_loader = [] { return !Scheduler::kIsGrouped || is_elected(); };
    Position at;
    for (; job.steps > 0; job = scheduler.next()) {
      if (!is_loader()) continue;
      auto a = feed_of_a(params, job);
      auto b = feed_of_b(params, job);
      unsigned const bytes = a.bytes() + b.bytes();
      CUTLASS_PRAGMA_NO_UNROLL
      for (int step = job.first_step; step < job.first_step + job.steps; ++step, at.advance()) {
        Barrier& full = shared.operands.acquire(at);
        full.arrive_and_expect(bytes);
        b.load(step, shared_address(shared.b[at.stage]), full);
        a.load(step, shared_address(shared.a[at.stage]), full);
      }
    }
    if (is_loader()) shared.operands.drain(at);
  }

  // By all threads. Skipping the main loop instead would cost every kernel registers.
  CUTLASS_DEVICE static void clear_stages(Shared& shared) {
    auto const clear = [](auto& array, auto zero) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = threadIdx.x; i < int(sizeof(array) / sizeof(zero)); i += kThreads) {
        reinterpret_cast<decltype(zero)*>(array)[i] = zero;
      }
    };
    clear(shared.a, uint4{});
    clear(shared.b, uint4{});
    if constexpr (!std::is_empty_v<typename A::Scales>) clear(shared.a_scales, 0u);
    if constexpr (!std::is_empty_v<typename B::Scales>) clear(shared.b_scales, 0u);
    fence_for_tma();
  }

  // With k = 0, each job takes one stage, as it is.
  CUTLASS_DEVICE static void pass_stages(Shared& shared, Scheduler& scheduler, Job job) {
    Position at;
    for (; job.steps > 0; job = scheduler.next(), at.advance()) {
      if (is_elected()) shared.operands.acquire(at).template arrive<kProducers>();
    }
    if (is_elected()) shared.operands.drain(at);
  }

  CUTLASS_DEVICE static void copy_operands(Params const& params, Shared& shared,
                                           Scheduler& scheduler, Job job, int copier) {
    for (Position at; job.steps > 0; job = scheduler.next()) {
      typename A::Copier const a(params.a, {job.l, job.row, job.end_row, copier, kCopiers});
      typename B::Copier const b(params.b,
                                 {job.l, job.column, params.epilogue.columns, copier, kCopiers});
      CUTLASS_PRAGMA_NO_UNROLL
      for (int step = job.first_step; step < job.first_step + job.steps; ++step, at.advance()) {
        Barrier& full = shared.operands.acquire(at);
        b.copy(step, shared_address(shared.b[at.stage]), shared_address(shared.b_scales + at.stage));
        a.copy(step, shared_address(shared.a[at.stage]), shared_address(shared.a_scales + at.stage));
        full.arrive_after_copies();
      }
    }
    await_copies();
  }

  CUTLASS_DEVICE static void load_for_epilogue(Params const& params, Shared& shared,
                                               Scheduler& scheduler, Job job, int group) {
    Epilogue epilogue(params.epilogue, shared.buffers[group], shared.loads[group], group);
    for (int round = 0; job.steps > 0; job = scheduler.next(), ++round) {
      if (is_turn_of(group, round) && is_owner(params, job)) epilogue.load(part_of(job, group));
    }
  }

  CUTLASS_DEVICE static void compute(Params const& params, Shared& shared, Scheduler& scheduler,
                                     Job job, int group) {
    Epilogue epilogue(params.epilogue, shared.buffers[group], shared.loads[group], group);
    Operands const operands(shared, Tile::kIsPingpong ? 0 : group);
    Position at;
    for (int round = 0; job.steps > 0; job = scheduler.next(), ++round) {
      if (!is_turn_of(group, round)) {
        at.advance(job.steps);
        continue;
      }
      if (Tile::kIsPingpong && round > 0) shared.turns[group].wait((round - 1) / 2 % 2);
      Sum sums[Tile::kBands][Tile::kWidth / 2];
      Multiplier::run(sums, operands, shared.operands, at, job.first_step, job.steps, [&] {
        if (Tile::kIsPingpong && threadIdx.x % 32 == 0) shared.turns[1 - group].arrive();
      });
      if constexpr (Scheduler::kSplits) {
        if (!params.splitter.settle(params.schedule.shares, job.first_step, job.steps, sums))
          continue;
      }
      epilogue.store(part_of(job, group), sums);
    }
    epilogue.drain();
  }

  CUTLASS_DEVICE static auto feed_of_a(Params const& params, Job const& job) {
    return typename A::Feed(params.a, job.row, job.l,
                            job.is_turned ? Cluster::in_column() : Cluster::in_row());
  }
  CUTLASS_DEVICE static auto feed_of_b(Params const& params, Job const& job) {
    return typename B::Feed(params.b, job.column, job.l,
                            job.is_turned ? Cluster::in_row() : Cluster::in_column());
  }

  CUTLASS_DEVICE static bool is_turn_of(int group, int round) {
    return !Tile::kIsPingpong || round % 2 == group;
  }

  CUTLASS_DEVICE static bool is_owner(Params const& params, Job const& job) {
    if constexpr (Scheduler::kSplits) {
      return job.first_step + job.steps == params.schedule.shares.depth;
    } else {
      return true;
    }
  }

  CUTLASS_DEVICE static Part part_of(Job const& job, int group) {
    int const offset = Tile::kIsPingpong ? 0 : group * Tile::kBands * 64;
    return {job.l, job.row + (Tile::kIsSwapped ? 0 : offset),
            job.column + (Tile::kIsSwapped ? offset : 0), job.first_row, job.end_row};
  }
};

}  // namespace evt::sm90
