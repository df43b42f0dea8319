// evt's ops and DAGs as nodes of the visitor trees of SM90 and SM100.
//
// They speak the interface of CUTLASS's sm90_visitor_tma_warpspecialized.hpp without including it.
// So a tree has two possible *hosts*: CUTLASS's collective epilogue, and evt's (epilogue.hpp).
// The Tiling is the host's. Beyond what core/fragment.hpp lists, it gives:
//
//   kTileRows, kTileColumns, kSubtileRows, kSubtileColumns, kLoadStages, kStoreStages, kIsGrouped
//   first_row(thread), first_column(thread)      where in a subtile a thread's fragment starts
//   tile_site(args)                              the tile that a callback's arguments name
//   Sm90EVT, Sm90AccFetch, Sm90SrcFetch          the tree itself, and its two leaves
#pragma once

#include "../core/dag.hpp"
#include "../core/launch.hpp"
#include "../core/tuple.hpp"

namespace evt::sm90 {

// A host works through a tile subtile by subtile, with m in the inner loop.
template <int kTileRows_, int kTileColumns_, int kSubtileRows_, int kSubtileColumns_>
struct Subtiles {
  static constexpr int kTileRows = kTileRows_, kTileColumns = kTileColumns_;
  static constexpr int kSubtileRows = kSubtileRows_, kSubtileColumns = kSubtileColumns_;
  static constexpr int kRowSlots = kTileRows / kSubtileRows, kColumnSlots = 1;
  static constexpr int kSubtiles = kRowSlots * (kTileColumns / kSubtileColumns);

  CUTLASS_DEVICE static Site subtile_site(Site site, int epi_m, int epi_n) {
    site.row += epi_m * kSubtileRows;
    site.column += epi_n * kSubtileColumns;
    site.row_slot = epi_m;
    site.column_slot = 0;  // Again, or the compiler would keep what it indexes out of registers.
    site.ends_rows = epi_n == kTileColumns / kSubtileColumns - 1;
    site.ends_columns = epi_m == kRowSlots - 1;
    return site;
  }
};

// Moves a site from a subtile's corner to a thread's first element.
template <class Tiling>
CUTLASS_DEVICE Site thread_site(Site site, int thread) {
  site.row += Tiling::first_row(thread);
  site.column += Tiling::first_column(thread);
  return site;
}

// The interface's callbacks: for the warp that loads for a tile, and the threads that visit it.
#define EVT_PRODUCER_CALLBACKS(F) F(begin) F(step) F(end)
#define EVT_CONSUMER_CALLBACKS(F) \
  F(begin) F(begin_loop) F(previsit) F(reduce) F(postreduce) F(tma_store) F(end_loop) F(end)

#define EVT_DO_NOTHING(name) \
  template <class... Args>   \
  CUTLASS_DEVICE void name(Args const&...) {}

// Neither is empty, since CUTLASS's trees cannot take a reference to an empty member of a tuple.
struct ProducerCallbacks {
  char unused = 0;
  EVT_PRODUCER_CALLBACKS(EVT_DO_NOTHING)
};

struct ConsumerCallbacks {
  char unused = 0;
  EVT_CONSUMER_CALLBACKS(EVT_DO_NOTHING)
  CUTLASS_DEVICE bool begin_sync_needed() const { return false; }
};

// All that a node needs if it has no workspace and loads nothing through the producer warp.
template <class Arguments_, class Params_ = Arguments_>
struct NodeBase {
  using Arguments = Arguments_;
  using Params = Params_;
  struct SharedStorage {};

  template <class ProblemShape>
  static Params to_underlying_arguments(ProblemShape const&, Arguments const& args, void*) {
    return args;
  }
  template <class ProblemShape>
  static bool can_implement(ProblemShape const&, Arguments const&) {
    return true;
  }
  template <class ProblemShape>
  static size_t get_workspace_size(ProblemShape const&, Arguments const&) {
    return 0;
  }
  template <class... Args>
  static cutlass::Status initialize_workspace(Args const&...) {
    return cutlass::Status::kSuccess;
  }

  // Only evt's host calls this, once, while the kernel before still runs.
  CUTLASS_DEVICE static void prefetch_descriptors(Params const&) {}

  CUTLASS_DEVICE bool is_producer_load_needed() const { return false; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }

  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(Args const&) {
    return ProducerCallbacks{};
  }
};

template <class Tiling, class Op>
struct Node : NodeBase<typename Op::Arguments> {
  using Params = typename Op::Arguments;
  using typename NodeBase<Params>::SharedStorage;

  Params const* params;

  CUTLASS_HOST_DEVICE Node() {}
  CUTLASS_HOST_DEVICE Node(Params const& params, SharedStorage const&) : params(&params) {}

  struct Callbacks : ConsumerCallbacks {
    Params const* params;
    Site first;
    typename Op::template State<Tiling> state;

    template <class Accumulators, class... Inputs>
    CUTLASS_DEVICE auto visit(Accumulators const&, int, int epi_m, int epi_n,
                              Inputs const&... inputs) {
      static_assert(Accumulators::kElements == Tiling::kRows * Tiling::kColumns,
                    "the Tiling must be that of the collective epilogue");
      return Op::visit(*params, state, Tiling::subtile_site(first, epi_m, epi_n), inputs...);
    }
  };

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    return Callbacks{{}, params, thread_site<Tiling>(Tiling::tile_site(args), args.thread_idx), {}};
  }
};

namespace detail {

#define EVT_CALL_EACH(name)                           \
  template <class... Args>                            \
  CUTLASS_DEVICE void name(Args const&... args) {     \
    (evt::get<kIndices>(members).name(args...), ...); \
  }

template <class Members, int... kIndices>
struct EachProducer {
  Members members;
  EVT_PRODUCER_CALLBACKS(EVT_CALL_EACH)
};

template <class Members, int... kIndices>
struct EachConsumer {
  Members members;
  EVT_CONSUMER_CALLBACKS(EVT_CALL_EACH)
  CUTLASS_DEVICE bool begin_sync_needed() const {
    return (evt::get<kIndices>(members).begin_sync_needed() || ...);
  }
};

template <class Order, class... Nodes>
struct Group;

template <int... kIndices, class... Nodes>
struct Group<Indices<kIndices...>, Nodes...>
    : NodeBase<Tuple<typename Nodes::Arguments...>, Tuple<typename Nodes::Params...>> {
  using Arguments = Tuple<typename Nodes::Arguments...>;
  using Params = Tuple<typename Nodes::Params...>;
  using SharedStorage = Tuple<typename Nodes::SharedStorage...>;

  Tuple<Nodes...> nodes;

  CUTLASS_HOST_DEVICE Group() {}
  CUTLASS_HOST_DEVICE Group(Params const& params, SharedStorage const& storage)
      : nodes(Nodes(evt::get<kIndices>(params), evt::get<kIndices>(storage))...) {}

  template <class ProblemShape>
  static Params to_underlying_arguments(ProblemShape const& shape, Arguments const& args, void*) {
    return Params(Nodes::to_underlying_arguments(shape, evt::get<kIndices>(args), nullptr)...);
  }
  template <class ProblemShape>
  static bool can_implement(ProblemShape const& shape, Arguments const& args) {
    return (Nodes::can_implement(shape, evt::get<kIndices>(args)) && ...);
  }

  CUTLASS_DEVICE static void prefetch_descriptors(Params const& params) {
    (Nodes::prefetch_descriptors(evt::get<kIndices>(params)), ...);
  }

  CUTLASS_DEVICE bool is_producer_load_needed() const {
    return (evt::get<kIndices>(nodes).is_producer_load_needed() || ...);
  }
  CUTLASS_DEVICE bool is_C_load_needed() const {
    return (evt::get<kIndices>(nodes).is_C_load_needed() || ...);
  }

  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(Args const& args) {
    return join<EachProducer>(evt::get<kIndices>(nodes).get_producer_load_callbacks(args)...);
  }
  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    return join<EachConsumer>(
        evt::get<kIndices>(nodes).template get_consumer_store_callbacks<kReferenceSrc>(args)...);
  }

 private:
  template <template <class, int...> class Each, class... Callbacks>
  CUTLASS_DEVICE static auto join(Callbacks const&... callbacks) {
    return Each<Tuple<Callbacks...>, kIndices...>{Tuple<Callbacks...>(callbacks...)};
  }
};

}  // namespace detail

#undef EVT_CALL_EACH
#undef EVT_DO_NOTHING
#undef EVT_CONSUMER_CALLBACKS
#undef EVT_PRODUCER_CALLBACKS

// Several nodes as one, which passes every call but `visit` on to each of them.
template <class... Nodes>
using Group = detail::Group<IndicesBelow<sizeof...(Nodes)>, Nodes...>;

template <class... Steps>
struct Dag : Group<typename Steps::Node...> {
  using Base = Group<typename Steps::Node...>;

  CUTLASS_HOST_DEVICE Dag() {}
  CUTLASS_HOST_DEVICE Dag(typename Base::Params const& params,
                          typename Base::SharedStorage const& storage)
      : Base(params, storage) {}

  template <class Members>
  struct Callbacks : Members {
    template <class Accumulators>
    CUTLASS_DEVICE auto visit(Accumulators const& acc, int epi_v, int epi_m, int epi_n) {
      return run_steps<Steps...>([&](auto step, auto const&... inputs) {
        return evt::get<decltype(step)::kIndex>(this->members)
            .visit(acc, epi_v, epi_m, epi_n, inputs...);
      });
    }
  };

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    auto members = Base::template get_consumer_store_callbacks<kReferenceSrc>(args);
    return Callbacks<decltype(members)>{members};
  }
};

// The root where no result is D. CUTLASS's collective still sizes a buffer by `ElementAux`, and
// wants values of that type.
template <class Tiling, class Tree,
          class Base = Dag<Step<Tree>, Step<Node<Tiling, Zeros<uint8_t>>>>>
struct WithoutD : Base {
  using ElementAux = uint8_t;
  using Base::Base;
};

}  // namespace evt::sm90
