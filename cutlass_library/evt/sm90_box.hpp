// TMA loads and stores through a view, for SM90 and SM100. CUTLASS's own take only plain matrices.
//
// The View, as in direct.hpp, gives the corner of the box that a subtile is in the tensor. Rows of
// the product run along its `kRowAxis`, and `kWidth` columns share each element of its unit axis.
#pragma once

#include <utility>

#include "direct.hpp"
#include "sm90_tensor_map.hpp"
#include "sm90_visitor.hpp"

namespace evt::sm90 {

// A box in shared memory: panels of at most 128 bytes a row, swizzled as TMA does it.
template <class Tiling, class Element, class View, int kRowAxis, int kWidth>
struct Box {
  static constexpr int kRank = View::kRank;
  static constexpr int kRowBytes = Tiling::kSubtileColumns / kWidth * sizeof(Element);
  static constexpr int kPanelRowBytes = kRowBytes < 128 ? kRowBytes : 128;
  static constexpr int kPanelColumns = kPanelRowBytes / sizeof(Element);
  static constexpr int kPanelBytes = kPanelRowBytes * Tiling::kSubtileRows;
  static constexpr int kPanels = kRowBytes / kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  // How many elements a thread moves at once.
  static constexpr int kLength = cute::min(Tiling::kRun / kWidth, 16 / int(sizeof(Element)));

  struct Arguments {
    Tensor<Element, View> tensor;
    int64_t extents[kRank];
  };

  struct Params {
    cute::TmaDescriptor descriptor;
    Tensor<Element, View> tensor;
  };

  // TMA wants the unit axis first.
  CUTLASS_HOST_DEVICE static constexpr int axis_of(int mode) {
    return mode == 0 ? View::kUnitAxis : mode <= View::kUnitAxis ? mode - 1 : mode;
  }

  static Params describe(Arguments const& args) {
    TensorMap<cute::uint_byte_t<sizeof(Element)>, kRank, kPanelRowBytes> map;
    for (int mode = 0; mode < kRank; ++mode) {
      int const axis = axis_of(mode);
      int const box = mode == 0 ? kPanelColumns : axis == kRowAxis ? Tiling::kSubtileRows : 1;
      map.modes[mode] = {args.extents[axis], args.tensor.strides[axis], box};
    }
    return {map.encode(args.tensor.data), args.tensor};
  }

  // Calls `copy(panel's offset in bytes, coordinates...)` for each panel.
  template <class Copy, int... kModes>
  CUTLASS_DEVICE static void for_panels(Place<kRank> const& corner, Copy const& copy,
                                        std::integer_sequence<int, kModes...>) {
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      copy(panel * kPanelBytes,
           int(corner.coordinates[axis_of(kModes)]) + (kModes == 0 ? panel * kPanelColumns : 0)...);
    }
  }

  // Calls `move(offset in bytes, r, c)` for each run of a thread's fragment.
  template <class Move>
  CUTLASS_DEVICE static void for_runs(int thread, Move const& move) {
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < Tiling::kRows; ++r) {
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < Tiling::kColumns; c += kLength * kWidth) {
        unsigned const row = Tiling::first_row(thread) + Tiling::row_offset(r);
        unsigned const column = Tiling::first_column(thread) + Tiling::column_offset(c);
        unsigned const byte = column / kWidth * sizeof(Element);
        unsigned const swizzle = row * kPanelRowBytes / 128 % (kPanelRowBytes / 16) * 16;
        move(byte / kPanelRowBytes * kPanelBytes + row * kPanelRowBytes +
                 (byte % kPanelRowBytes ^ swizzle),
             r, c);
      }
    }
  }

  template <int kStages>
  struct alignas(1024) Buffers {
    unsigned char stages[kStages][kBytes];
  };
};

template <class Tiling, class Element, class View, int kRowAxis, int kWidth>
struct BoxLoad : NodeBase<typename Box<Tiling, Element const, View, kRowAxis, kWidth>::Arguments,
                          typename Box<Tiling, Element const, View, kRowAxis, kWidth>::Params> {
  using Layout = Box<Tiling, Element const, View, kRowAxis, kWidth>;
  using Params = typename Layout::Params;
  using SharedStorage = typename Layout::template Buffers<Tiling::kLoadStages>;

  Params const* params;
  SharedStorage* buffers;

  template <class ProblemShape>
  static Params to_underlying_arguments(ProblemShape const&, typename Layout::Arguments const& args,
                                        void*) {
    return Layout::describe(args);
  }

  CUTLASS_HOST_DEVICE BoxLoad() {}
  CUTLASS_HOST_DEVICE BoxLoad(Params const& params, SharedStorage const& buffers)
      : params(&params), buffers(const_cast<SharedStorage*>(&buffers)) {}

  CUTLASS_DEVICE bool is_producer_load_needed() const { return true; }

  struct Producer : fusion::EmptyProducerLoadCallbacks {
    Params const* params;
    SharedStorage* buffers;
    Site tile;

    CUTLASS_DEVICE void step(uint64_t* barrier, int epi_m, int epi_n, int iteration, bool issue) {
      if (!issue) return;
      Site const site = Tiling::subtile_site(tile, epi_m, epi_n);
      auto corner = View::at(params->tensor.sizes, site.l, site.row, site.column);
      // A box outside the tensor is filled with zeros.
      if (!corner.is_inside) corner.coordinates[kRowAxis] = -Tiling::kSubtileRows;
      cutlass::arch::ClusterTransactionBarrier::expect_transaction(barrier, Layout::kBytes);
      unsigned char* const buffer = buffers->stages[iteration % Tiling::kLoadStages];
      auto const copy = [&](int offset, auto... coordinates) {
        cute::SM90_TMA_LOAD::copy(&params->descriptor, barrier,
                                  uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), buffer + offset,
                                  coordinates...);
      };
      Layout::for_panels(corner, copy, std::make_integer_sequence<int, View::kRank>{});
    }
  };

  struct Consumer : fusion::EmptyConsumerStoreCallbacks {
    SharedStorage const* buffers;
    int thread;
    Fragment<Wide<Element>, Tiling> values;

    CUTLASS_DEVICE void previsit(int, int, int iteration, bool) {
      unsigned char const* const buffer = buffers->stages[iteration % Tiling::kLoadStages];
      Layout::for_runs(thread, [&](unsigned offset, int r, int c) {
        auto const run = *reinterpret_cast<Run<Element, Layout::kLength> const*>(buffer + offset);
        put_run<kWidth, Tiling>(values, r, c, run);
      });
    }

    template <class Accumulators>
    CUTLASS_DEVICE auto visit(Accumulators const&, int, int, int) {
      return values;
    }
  };

  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(Args const& args) {
    return Producer{{}, params, buffers, Tiling::tile_site(args.tile_coord_mnkl, 0)};
  }

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    return Consumer{{}, buffers, args.thread_idx, {}};
  }
};

template <class Tiling, class Element, class View, int kRowAxis, int kWidth>
struct BoxStore : NodeBase<typename Box<Tiling, Element, View, kRowAxis, kWidth>::Arguments,
                           typename Box<Tiling, Element, View, kRowAxis, kWidth>::Params> {
  using Layout = Box<Tiling, Element, View, kRowAxis, kWidth>;
  using Params = typename Layout::Params;
  using SharedStorage = typename Layout::template Buffers<Tiling::kStoreStages>;

  Params const* params;
  SharedStorage* buffers;

  template <class ProblemShape>
  static Params to_underlying_arguments(ProblemShape const&, typename Layout::Arguments const& args,
                                        void*) {
    return Layout::describe(args);
  }

  CUTLASS_HOST_DEVICE BoxStore() {}
  CUTLASS_HOST_DEVICE BoxStore(Params const& params, SharedStorage const& buffers)
      : params(&params), buffers(const_cast<SharedStorage*>(&buffers)) {}

  struct Consumer : fusion::EmptyConsumerStoreCallbacks {
    Params const* params;
    SharedStorage* buffers;
    Site tile;
    int thread;
    int rows_owned;  // How many of the tile's rows belong to its group.
    Fragment<Wide<Element>, Tiling> values;

    template <class Accumulators, class Input>
    CUTLASS_DEVICE Input visit(Accumulators const&, int, int, int, Input const& input) {
      values = widen(input);  // The buffer may still be on its way out.
      return input;
    }

    CUTLASS_DEVICE void postreduce(int epi_m, int epi_n, int iteration, bool issue) {
      if (!issue) return;
      if (!is_whole(epi_m)) {
        Site const site = thread_site<Tiling>(Tiling::subtile_site(tile, epi_m, epi_n), thread);
        Store<Element, View, 2 / kWidth, kWidth>::template store<Tiling>(params->tensor, site, values);
        return;
      }
      unsigned char* const buffer = buffers->stages[iteration % Tiling::kStoreStages];
      Layout::for_runs(thread, [&](unsigned offset, int r, int c) {
        *reinterpret_cast<Run<Element, Layout::kLength>*>(buffer + offset) =
            take_run<Element, Layout::kLength, Tiling, kWidth>(values, r, c);
      });
    }

    CUTLASS_DEVICE void tma_store(int epi_m, int epi_n, int iteration, bool issue) {
      if (!issue || !is_whole(epi_m)) return;
      Site const site = Tiling::subtile_site(tile, epi_m, epi_n);
      auto const corner = View::at(params->tensor.sizes, site.l, site.row, site.column);
      // Stored boxes tile the tensor, so one whose corner is outside has nothing inside.
      if (!corner.is_inside || !params->tensor.sizes.has(site.row, site.column)) return;
      unsigned char const* const buffer = buffers->stages[iteration % Tiling::kStoreStages];
      auto const copy = [&](int offset, auto... coordinates) {
        cute::SM90_TMA_STORE::copy(&params->descriptor, buffer + offset, coordinates...);
      };
      Layout::for_panels(corner, copy, std::make_integer_sequence<int, View::kRank>{});
    }

    // A box that reaches past its group's last row would overwrite the next group's first.
    CUTLASS_DEVICE bool is_whole(int epi_m) const {
      return !Tiling::kIsGrouped || (epi_m + 1) * Tiling::kSubtileRows <= rows_owned;
    }
  };

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    Site const tile = Tiling::tile_site(args.tile_coord_mnkl, args.thread_idx);
    int rows_owned = 0;
    if constexpr (Tiling::kIsGrouped) rows_owned = params->tensor.sizes.end_of(tile.l) - tile.row;
    return Consumer{{}, params, buffers, tile, args.thread_idx, rows_owned, {}};
  }
};

}  // namespace evt::sm90
