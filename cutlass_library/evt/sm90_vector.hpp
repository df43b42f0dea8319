// A vector along m or n, fetched by the epilogue's producer warp while the main loop still runs.
// CUTLASS's broadcast nodes start their loads only once it is over, and the tensor cores wait.
#pragma once

#include "direct.hpp"
#include "sm90_visitor.hpp"

namespace evt::sm90 {

// The View, as in direct.hpp, may depend on l and on `kAxis`, which is 'm' or 'n'.
template <class Tiling, class Element, class View, char kAxis>
struct Vector : NodeBase<typename Load<Element, View>::Arguments> {
  using Params = typename Load<Element, View>::Arguments;
  using Value = Wide<Element>;

  static constexpr int kLength = kAxis == 'm' ? Tiling::kTileRows : Tiling::kTileColumns;
  static constexpr int kSubtiles = Tiling::kRowSlots * Tiling::kTileColumns / Tiling::kSubtileColumns;
  // The producer is at most kLoadStages subtiles ahead of the tile that is being read.
  static constexpr int kBuffers = 1 + (Tiling::kLoadStages + kSubtiles - 2) / kSubtiles;

  struct alignas(16) SharedStorage {
    Value tiles[kBuffers][kLength];
  };

  Params const* params;
  SharedStorage* buffers;

  CUTLASS_HOST_DEVICE Vector() {}
  CUTLASS_HOST_DEVICE Vector(Params const& params, SharedStorage const& buffers)
      : params(&params), buffers(const_cast<SharedStorage*>(&buffers)) {}

  CUTLASS_DEVICE bool is_producer_load_needed() const { return true; }

  struct Producer : fusion::EmptyProducerLoadCallbacks {
    Params const* params;
    SharedStorage* buffers;
    Site tile;
    int lane;

    // Each lane's arrival at the stage's barrier publishes what it has written here.
    CUTLASS_DEVICE void step(uint64_t*, int epi_m, int epi_n, unsigned iteration, bool) {
      if (epi_m != 0 || epi_n != 0) return;
      Value values[kLength / 32];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kLength / 32; ++i) {
        Site site = tile;
        (kAxis == 'm' ? site.row : site.column) += i * 32 + lane;
        evt::Op::State<PointTiling> none;
        values[i] = Load<Element, View>::visit(*params, none, site)[0];
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kLength / 32; ++i) {
        buffers->tiles[iteration / kSubtiles % kBuffers][i * 32 + lane] = values[i];
      }
    }
  };

  struct Consumer : fusion::EmptyConsumerStoreCallbacks {
    SharedStorage const* buffers;
    int thread;
    Fragment<Value, Tiling> values;

    CUTLASS_DEVICE void previsit(int epi_m, int epi_n, unsigned iteration, bool) {
      Value const* const tile = buffers->tiles[iteration / kSubtiles % kBuffers];
      int const row = epi_m * Tiling::kSubtileRows + Tiling::first_row(thread);
      int const column = epi_n * Tiling::kSubtileColumns + Tiling::first_column(thread);
      CUTLASS_PRAGMA_UNROLL
      for (int r = 0; r < Tiling::kRows; ++r) {
        CUTLASS_PRAGMA_UNROLL
        for (int c = 0; c < Tiling::kColumns; c += 2) {
          // A pair of columns has two values of a row vector, and twice the same of a column.
          constexpr int kValues = kAxis == 'm' ? 1 : 2;
          int const at = kAxis == 'm' ? row + Tiling::row_offset(r) : column + Tiling::column_offset(c);
          put_run<2 / kValues, Tiling>(values, r, c,
                                       *reinterpret_cast<Run<Value, kValues> const*>(tile + at));
        }
      }
    }

    template <class Accumulators>
    CUTLASS_DEVICE auto visit(Accumulators const&, int, int, int) {
      return values;
    }
  };

  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(Args const& args) {
    return Producer{{}, params, buffers, Tiling::tile_site(args.tile_coord_mnkl, 0), args.thread_idx};
  }

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    return Consumer{{}, buffers, args.thread_idx, {}};
  }
};

}  // namespace evt::sm90
