// A vector along m or n, or a scalar, fetched by the epilogue's producer warp while the main loop
// still runs. CUTLASS's broadcast nodes start their loads only once it is over, and the tensor
// cores wait.
#pragma once

#include "../ops/direct.hpp"
#include "visitor.hpp"

namespace evt::sm90 {

// The View, as in ops/direct.hpp, may depend on l and on `kAxis`, which is 'l', 'm' or 'n'.
template <class Tiling, class Element, class View, char kAxis>
struct Vector : NodeBase<typename Load<Element, View>::Arguments> {
  using Params = typename Load<Element, View>::Arguments;
  using Value = Wide<Element>;

  static constexpr int kLength = kAxis == 'm'   ? Tiling::kTileRows
                                 : kAxis == 'n' ? Tiling::kTileColumns
                                                : 1;
  // A subtile is read once its stage is released, so the producer may be kLoadStages further on.
  static constexpr int kBuffers =
      1 + (Tiling::kLoadStages + Tiling::kSubtiles - 1) / Tiling::kSubtiles;

  struct alignas(16) SharedStorage {
    Value tiles[kBuffers][kLength];

    CUTLASS_DEVICE Value* at(unsigned iteration) {
      return tiles[iteration / Tiling::kSubtiles % kBuffers];
    }
  };

  Params const* params;
  SharedStorage* buffers;

  CUTLASS_HOST_DEVICE Vector() {}
  CUTLASS_HOST_DEVICE Vector(Params const& params, SharedStorage const& buffers)
      : params(&params), buffers(const_cast<SharedStorage*>(&buffers)) {}

  CUTLASS_DEVICE bool is_producer_load_needed() const { return true; }

  struct Producer : ProducerCallbacks {
    Params const* params;
    SharedStorage* buffers;
    Site tile;
    int lane;

    // Each lane's arrival at the stage's barrier publishes what it has written here.
    CUTLASS_DEVICE void step(uint64_t*, int epi_m, int epi_n, unsigned iteration, bool) {
      if (epi_m != 0 || epi_n != 0) return;
      // Or else the compiler works out every vector's addresses ahead, and this warp spills them.
      asm volatile("" : "+r"(lane));
      constexpr int kCount = (kLength + 31) / 32;
      Value values[kCount];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i) {
        Site site = tile;
        if (kAxis != 'l') (kAxis == 'm' ? site.row : site.column) += i * 32 + lane;
        evt::Op::State<PointTiling> none;
        values[i] = Load<Element, View>::visit(*params, none, site)[0];
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (kLength % 32 == 0 || i * 32 + lane < kLength)
          buffers->at(iteration)[i * 32 + lane] = values[i];
      }
    }
  };

  struct Consumer : ConsumerCallbacks {
    SharedStorage* buffers;
    int thread;
    Value const* buffer;

    CUTLASS_DEVICE void previsit(int, int, unsigned iteration, bool) { buffer = buffers->at(iteration); }

    // Read no sooner, a value takes a register only while it is needed.
    template <class Accumulators>
    CUTLASS_DEVICE auto visit(Accumulators const&, int, int epi_m, int epi_n) {
      constexpr int kRun = kAxis == 'm' ? Tiling::kRowRun : kAxis == 'n' ? Tiling::kRun : 1;
      int const first = kAxis == 'm' ? epi_m * Tiling::kSubtileRows + Tiling::first_row(thread)
                        : kAxis == 'n'
                            ? epi_n * Tiling::kSubtileColumns + Tiling::first_column(thread)
                            : 0;
      Value const* const own = buffer + first;
      Fragment<Value, Tiling> values;
      CUTLASS_PRAGMA_UNROLL
      for (int r = 0; r < Tiling::kRows; ++r) {
        CUTLASS_PRAGMA_UNROLL
        for (int c = 0; c < Tiling::kColumns; ++c) {
          // The compiler reads each run once.
          int const at = kAxis == 'm'   ? Tiling::row_offset(r)
                         : kAxis == 'n' ? Tiling::column_offset(c)
                                        : 0;
          auto const run = *reinterpret_cast<Run<Value, kRun> const*>(own + at / kRun * kRun);
          values[Tiling::index(r, c)] = run[at % kRun];
        }
      }
      return values;
    }
  };

  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(Args const& args) {
    return Producer{{}, params, buffers, Tiling::tile_site(args), args.thread_idx};
  }

  template <bool kReferenceSrc, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    return Consumer{{}, buffers, args.thread_idx, {}};
  }
};

}  // namespace evt::sm90
