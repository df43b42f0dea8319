// The host of a visitor tree in evt's SM90 kernel. It makes the calls that CUTLASS's collective
// epilogue makes, and like that it loads one tile, C, and stores one, D, by itself. That one needs
// CuTe, and has the product's rows on the instruction's fixed axis, so it could not swap operands.
//
// Each warp group has one, with its own buffers and producer warp, and never waits for the other.
#pragma once

#include "box.hpp"
#include "instruction.hpp"
#include "pipeline.hpp"
#include "tree.hpp"

namespace evt::sm90 {

// A warp group's part of a tile.
struct Part {
  int l, row, column;
  int first_row, end_row;  // Those of the product, or of the tile's group.
};

// C or D: a plain matrix that is contiguous along `kAxis`, 'm' or 'n'. The element may be void.
template <class Element_, char kAxis>
struct Matrix {
  using Element = Element_;
  static constexpr char kContiguous = kAxis;
};

// With `kIsRolled`, all columns of subtiles share one copy of the tree's code. The copies of a long
// tree would overflow the instruction cache.
template <class Tiling, class Tree, class C, class D, bool kIsRolled = false>
class Epilogue {
  // Stands for a C or a D that the tree does not have.
  struct Nothing : ConsumerCallbacks {
    template <class... Args>
    CUTLASS_DEVICE int visit(Args const&...) {
      return 0;
    }
  };
  template <class Matrix, template <class, class, char> class Move>
  using NodeFor = std::conditional_t<std::is_void_v<typename Matrix::Element>, Leaf<Nothing>,
                                     Move<Tiling, typename Matrix::Element, Matrix::kContiguous>>;
  using LoadC = NodeFor<C, TileLoad>;
  using StoreD = NodeFor<D, TileStore>;
  using Nodes = Group<Tree, LoadC, StoreD>;

 public:
  static constexpr bool kLoads = Tiling::kLoadStages > 0;
  static constexpr int kRowAlignment = Tiling::kRowAlignment;

  struct Strides {
    int64_t m, n, l;
  };
  struct Arguments {
    typename Tree::Arguments tree;
    typename C::Element const* c;
    Strides c_strides;
    typename D::Element* d;
    Strides d_strides;
  };
  struct Params {
    typename Nodes::Params nodes;
    int columns;
  };
  using Buffers = typename Nodes::SharedStorage;
  using Loads = Pipeline<kLoads ? Tiling::kLoadStages : 1>;

  static Status describe(Problem const& problem, Arguments const& args, Params& params) {
    typename Nodes::Arguments const all(args.tree,
                                        arguments_of<LoadC>(problem, args.c, args.c_strides),
                                        arguments_of<StoreD>(problem, args.d, args.d_strides));
    if (!Nodes::can_implement(problem, all)) return kBadArgument;  // The node has said why.
    params = {Nodes::to_underlying_arguments(problem, all, nullptr), problem.n};
    return kSuccess;
  }

  CUTLASS_DEVICE static void initialise(Loads& loads) {
    if (kLoads) loads.initialise(/*producer_threads=*/32, /*releases=*/128);
  }
  CUTLASS_DEVICE static void prefetch(Params const& params) {
    Nodes::prefetch_descriptors(params.nodes);
  }

  CUTLASS_DEVICE Epilogue(Params const& params, Buffers& buffers, Loads& loads, int group)
      : params_(params), nodes_(params.nodes, buffers), loads_(loads), group_(group) {}

  // By the producer warp.
  CUTLASS_DEVICE void load(Part const& part) {
    if (is_padding(part)) return;
    auto callbacks = nodes_.get_producer_load_callbacks(args_of(part, threadIdx.x % 32));
    callbacks.begin();
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned i = 0; i < Tiling::kSubtiles; ++i) {
      unsigned const iteration = tiles_done_ * Tiling::kSubtiles + i;
      Barrier& full = loads_.acquire(Loads::Position::after(iteration));
      callbacks.step(&full.state, i % Tiling::kRowSlots, i / Tiling::kRowSlots, iteration,
                     is_elected());
      full.arrive();
    }
    callbacks.end();
    ++tiles_done_;
  }

  // By the warp group.
  template <class Sum, int kBands, int kCount>
  CUTLASS_DEVICE void store(Part const& part, Sum const (&sums)[kBands][kCount]) {
    if (is_padding(part)) return;
    auto callbacks =
        nodes_.template get_consumer_store_callbacks<true>(args_of(part, threadIdx.x % 128));
    callbacks.begin();
#pragma unroll kIsRolled ? 1 : kAcross
    for (int epi_n = 0; epi_n < kAcross; ++epi_n) {
      CUTLASS_PRAGMA_UNROLL
      for (int epi_m = 0; epi_m < Tiling::kRowSlots; ++epi_m) {
        visit(callbacks, epi_m, epi_n, fragment_of(sums, epi_m, epi_n));
      }
    }
    callbacks.end();
    ++tiles_done_;
  }

  // A block must not end while TMA still reads its buffers.
  CUTLASS_DEVICE void drain() const {
    if (Tiling::kStoreStages > 0 && is_sender_) await_stores<0>();
  }

 private:
  static constexpr int kAcross = Tiling::kSubtiles / Tiling::kRowSlots;

  // Registers cannot be indexed, so a rolled loop branches to its own.
  template <class Sum, int kBands, int kCount>
  CUTLASS_DEVICE static auto fragment_of(Sum const (&sums)[kBands][kCount], int epi_m, int epi_n) {
    constexpr int kSize = Tiling::kRows * Tiling::kColumns;
    Fragment<Sum, Tiling> own;
    CUTLASS_PRAGMA_UNROLL
    for (int n = 0; n < kAcross; ++n) {
      if (n != epi_n) continue;
      int const band = Tiling::kIsSwapped ? n : epi_m, along = Tiling::kIsSwapped ? epi_m : n;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kSize; ++i) own[i] = sums[band][Tiling::sum_for(along * kSize + i)];
      if constexpr (kIsRolled) pin(own.values);
    }
    return own;
  }

  template <class Callbacks, class Sums>
  CUTLASS_DEVICE void visit(Callbacks& callbacks, int epi_m, int epi_n, Sums own) {
    unsigned const iteration = tiles_done_ * Tiling::kSubtiles + epi_n * Tiling::kRowSlots + epi_m;
    callbacks.begin_loop(epi_m, epi_n);
    take_loads(callbacks, epi_m, epi_n, iteration);

    Tiling::arrange(own);
    auto const c = evt::get<1>(callbacks.members).visit(own, 0, epi_m, epi_n);
    Accumulators<Sums, std::decay_t<decltype(c)>> const acc{own, c};
    auto const d = evt::get<0>(callbacks.members).visit(acc, 0, epi_m, epi_n);
    evt::get<2>(callbacks.members).visit(acc, 0, epi_m, epi_n, d);

    send_stores(callbacks, epi_m, epi_n, iteration);
    callbacks.end_loop(epi_m, epi_n);
  }

  template <class Callbacks>
  CUTLASS_DEVICE void take_loads(Callbacks& callbacks, int epi_m, int epi_n, unsigned iteration) {
    auto const at = Loads::Position::after(iteration);
    if constexpr (kLoads) loads_.await(at);
    callbacks.previsit(epi_m, epi_n, iteration, bool{kLoads});
    if constexpr (kLoads) loads_.release_thread(at);
  }

  // With several buffers, one barrier says both that this one is written and that the next is free.
  template <class Callbacks>
  CUTLASS_DEVICE void send_stores(Callbacks& callbacks, int epi_m, int epi_n,
                                  unsigned iteration) const {
    constexpr int kStages = Tiling::kStoreStages;
    if constexpr (kStages == 1) {
      if (is_sender_) await_stores<0>();
      sync_warp_group(group_);
    }
    callbacks.postreduce(epi_m, epi_n, iteration, true);
    if constexpr (kStages > 0) {
      fence_for_tma();
      if constexpr (kStages > 1) {
        if (is_sender_) await_stores<kStages - 2>();
      }
      sync_warp_group(group_);
      callbacks.tma_store(epi_m, epi_n, iteration, is_sender_);
      if (is_sender_) commit_stores();
    }
  }

  template <class Node, class Element>
  static typename Node::Arguments arguments_of(Problem const& problem, Element* data,
                                               Strides strides) {
    if constexpr (std::is_void_v<Element>) {
      return {};
    } else {
      return {{data, {strides.l, strides.m, strides.n}, {problem.m, problem.n}},
              {problem.l, problem.m, problem.n}};
    }
  }

  CUTLASS_DEVICE static typename Tiling::Args args_of(Part const& part, int thread) {
    return {part.l, part.row, part.column, thread, part.first_row, part.end_row};
  }

  CUTLASS_DEVICE bool is_padding(Part const& part) const {
    return part.row >= part.end_row || part.column >= params_.columns;
  }

  Params const& params_;
  Nodes nodes_;
  Loads& loads_;
  int group_;
  bool is_sender_ = threadIdx.x % 128 == 0;  // It starts the warp group's TMA stores.
  unsigned tiles_done_ = 0;
};

}  // namespace evt::sm90
