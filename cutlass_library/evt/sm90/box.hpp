// TMA loads and stores through a view, for SM90 and SM100. CUTLASS's own take only plain matrices.
//
// The View, as in ops/direct.hpp, gives the corner of the box that a subtile is in the tensor. Rows of
// the product run along its `kRowAxis`, and columns along `kColumnAxis`. One of the two is the unit
// axis. `kWidth` columns share each element.
#pragma once

#include "../core/sizes.hpp"
#include "box_layout.hpp"
#include "tma.hpp"
#include "visitor.hpp"

namespace evt::sm90 {

// `Element` is const for a load.
template <class Tiling, class Element, class View, int kRowAxis, int kColumnAxis, int kWidth>
struct Box {
  static constexpr int kRank = View::kRank;
  static constexpr bool kIsColumnMajor = kRowAxis == View::kUnitAxis;
  using Layout = BoxLayout<Tiling, std::remove_const_t<Element>, kIsColumnMajor, kWidth>;

  struct Arguments {
    Tensor<Element, View> tensor;
    int64_t extents[kRank];
  };

  struct Params {
    TensorMap<kRank> map;
    Tensor<Element, View> tensor;
  };

  template <int kStages>
  struct Node : NodeBase<Arguments, Params> {
    using SharedStorage = typename Layout::template Buffers<kStages>;

    Params const* params;
    SharedStorage* buffers;

    CUTLASS_HOST_DEVICE Node() {}
    CUTLASS_HOST_DEVICE Node(Params const& params, SharedStorage const& buffers)
        : params(&params), buffers(const_cast<SharedStorage*>(&buffers)) {}

    template <class ProblemShape>
    static bool can_implement(ProblemShape const&, Arguments const& args) {
      TensorMap<kRank> map;
      return describe(args, map) == kSuccess;
    }
    template <class ProblemShape>
    static Params to_underlying_arguments(ProblemShape const&, Arguments const& args, void*) {
      Params made{{}, args.tensor};
      describe(args, made.map);
      return made;
    }

    CUTLASS_DEVICE static void prefetch_descriptors(Params const& params) { params.map.prefetch(); }
  };

  // Calls `copy(corner, the panel's offset in its buffer)` for each panel of a subtile.
  template <class Copy>
  CUTLASS_DEVICE static void for_panels(Place<kRank> const& place, Copy const& copy) {
    int corner[kRank];
    CUTLASS_PRAGMA_UNROLL
    for (int mode = 0; mode < kRank; ++mode) corner[mode] = int(place.coordinates[axis_of(mode)]);
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < Layout::kPanels; ++panel, corner[0] += Layout::kLine) {
      copy(corner, panel * Layout::kPanelBytes);
    }
  }

 private:
  // TMA wants the unit axis first.
  CUTLASS_HOST_DEVICE static constexpr int axis_of(int mode) {
    return mode == 0 ? View::kUnitAxis : mode <= View::kUnitAxis ? mode - 1 : mode;
  }

  static Status describe(Arguments const& args, TensorMap<kRank>& map) {
    constexpr int kLineAxis = kIsColumnMajor ? kColumnAxis : kRowAxis;
    Mode modes[kRank];
    for (int mode = 0; mode < kRank; ++mode) {
      int const axis = axis_of(mode);
      modes[mode] = {args.extents[axis], args.tensor.strides[axis],
                     mode == 0           ? Layout::kLine
                     : axis == kLineAxis ? Layout::kLines
                                         : 1};
    }
    return map.template describe<Element>(args.tensor.data, modes);
  }
};

template <class Tiling, class Element, class View, int kRowAxis, int kColumnAxis, int kWidth>
struct BoxLoad : Box<Tiling, Element const, View, kRowAxis, kColumnAxis,
                     kWidth>::template Node<Tiling::kLoadStages> {
  using Boxes = Box<Tiling, Element const, View, kRowAxis, kColumnAxis, kWidth>;
  using Base = typename Boxes::template Node<Tiling::kLoadStages>;
  using Layout = typename Boxes::Layout;
  using Base::Base;

  CUTLASS_DEVICE bool is_producer_load_needed() const { return true; }

  struct Producer : ProducerCallbacks {
    Base node;
    Site tile;

    CUTLASS_DEVICE void step(uint64_t* full, int epi_m, int epi_n, unsigned iteration, bool issue) {
      if (!issue) return;
      auto& barrier = *reinterpret_cast<Barrier*>(full);
      barrier.expect(Layout::kBytes);
      unsigned const buffer = shared_address(node.buffers->stages[iteration % Tiling::kLoadStages]);
      Boxes::for_panels(corner_of(epi_m, epi_n), [&](auto const& corner, int offset) {
        node.params->map.load(corner, buffer + offset, barrier);
      });
    }

    CUTLASS_DEVICE auto corner_of(int epi_m, int epi_n) const {
      Site const site = Tiling::subtile_site(tile, epi_m, epi_n);
      auto corner = View::at(node.params->tensor.sizes, site.l, site.row, site.column);
      // A box outside the tensor is filled with zeros.
      if (!corner.is_inside) corner.coordinates[kRowAxis] = -Tiling::kSubtileRows;
      return corner;
    }
  };

  struct Consumer : ConsumerCallbacks {
    Base node;
    int thread;
    typename Layout::Values values;

    CUTLASS_DEVICE void previsit(int, int, unsigned iteration, bool) {
      Layout::read(node.buffers->stages[iteration % Tiling::kLoadStages], thread, values);
      fence_for_tma();  // The host releases the buffer next.
    }

    template <class Accumulators>
    CUTLASS_DEVICE auto visit(Accumulators const&, int, int, int) {
      return values;
    }
  };

  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(Args const& args) {
    return Producer{{}, *this, Tiling::tile_site(args)};
  }

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    return Consumer{{}, *this, args.thread_idx, {}};
  }
};

template <class Tiling, class Element, class View, int kRowAxis, int kColumnAxis, int kWidth>
struct BoxStore : Box<Tiling, Element, View, kRowAxis, kColumnAxis,
                      kWidth>::template Node<Tiling::kStoreStages> {
  using Boxes = Box<Tiling, Element, View, kRowAxis, kColumnAxis, kWidth>;
  using Base = typename Boxes::template Node<Tiling::kStoreStages>;
  using Layout = typename Boxes::Layout;
  using Base::Base;

  struct Consumer : ConsumerCallbacks {
    Base node;
    Site tile;
    int thread;
    typename Layout::Values values;

    template <class Accumulators, class Input>
    CUTLASS_DEVICE Input visit(Accumulators const&, int, int, int, Input const& input) {
      // The buffer may still be on its way out.
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Input::kElements; ++i) values[i] = widen(input, i);
      return input;
    }

    CUTLASS_DEVICE void postreduce(int, int, unsigned iteration, bool issue) {
      if (issue) Layout::write(node.buffers->stages[iteration % Tiling::kStoreStages], thread, values);
    }

    // A host has all threads call this, after a barrier.
    CUTLASS_DEVICE void tma_store(int epi_m, int epi_n, unsigned iteration, bool issue) {
      if constexpr (Tiling::kIsGrouped) {
        // A box that reaches outside its group's rows would overwrite another group's.
        int const row = tile.row + epi_m * Tiling::kSubtileRows;
        int const first = tile.group.start - row, end = tile.group.end - row;
        if (first > 0 || end < Tiling::kSubtileRows) {
          return store_rows(Tiling::subtile_site(tile, epi_m, epi_n),
                            node.buffers->stages[iteration % Tiling::kStoreStages], max(first, 0),
                            min(end, Tiling::kSubtileRows));
        }
      }
      if (!issue) return;
      auto const& sizes = node.params->tensor.sizes;
      Site const site = Tiling::subtile_site(tile, epi_m, epi_n);
      auto const place = View::at(sizes, site.l, site.row, site.column);
      // Stored boxes tile the tensor, so one whose corner is outside has nothing inside.
      if (!place.is_inside || !sizes.has(site.row, site.column)) return;
      unsigned const buffer =
          shared_address(node.buffers->stages[iteration % Tiling::kStoreStages]);
      Boxes::for_panels(place, [&](auto const& corner, int offset) {
        node.params->map.store(corner, buffer + offset);
      });
    }

    // By a warp group, in runs of 16 bytes. A row of the tensor is whole runs long.
    CUTLASS_DEVICE void store_rows(Site const& site, char const* stage, int first, int end) const {
      static_assert(!Boxes::kIsColumnMajor, "a group starts at any row, and a box cannot");
      constexpr int kVector = 16 / Layout::kSize, kRuns = Layout::kLength / kVector;
      auto const& tensor = node.params->tensor;
      int const at = unsigned(thread) % kRuns * kVector, n = site.column + at * kWidth;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int row = first + unsigned(thread) / kRuns; row < end; row += 128 / kRuns) {
        auto const place = View::at(tensor.sizes, site.l, site.row + row, n);
        if (!place.is_inside || n >= tensor.sizes.columns) continue;
        tensor.template run_at<kVector>(place) =
            *reinterpret_cast<Run<Element, kVector> const*>(stage + Layout::offset_of(row, at));
      }
    }
  };

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    return Consumer{{}, *this, Tiling::tile_site(args), args.thread_idx, {}};
  }
};

// The view of a tensor over (l, m, n) that is contiguous along `kAxis`, 'm' or 'n'.
template <char kAxis>
struct PlainView {
  using Sizes = Extent;
  static constexpr int kRank = 3, kUnitAxis = kAxis == 'm' ? 1 : 2;

  CUTLASS_DEVICE static Place<kRank> at(Sizes const&, int l, int m, int n) {
    return {{l, m, n}, true};
  }
};

template <class Tiling, class Element, char kContiguous>
using TileLoad = BoxLoad<Tiling, Element, PlainView<kContiguous>, 1, 2, 1>;

template <class Tiling, class Element, char kContiguous>
using TileStore = BoxStore<Tiling, Element, PlainView<kContiguous>, 1, 2, 1>;

}  // namespace evt::sm90
