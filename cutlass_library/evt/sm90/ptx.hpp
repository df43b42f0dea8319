// Hopper's instructions for barriers and copies, by name. SM100 has them too.
#pragma once

#include <cutlass/cutlass.h>

#include <cstdint>

namespace evt::sm90 {

CUTLASS_DEVICE unsigned shared_address(void const* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

// The same for a whole warp, and the shuffle lets the compiler know it.
CUTLASS_DEVICE int own_warp() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

// True in one lane of a warp, and always the same one.
CUTLASS_DEVICE bool is_elected() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Counts arrivals, and the bytes of the copies that name it. Once all are in, its phase flips.
struct Barrier {
  uint64_t state;

  CUTLASS_DEVICE void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  template <int kCount = 1>
  CUTLASS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "n"(kCount)
                 : "memory");
  }
  // At this barrier's twin in a block of the cluster.
  CUTLASS_DEVICE void arrive_in(unsigned rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  // Once this thread's `copy_async` calls so far are complete. It does not wait for them.
  CUTLASS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  CUTLASS_DEVICE void expect(unsigned bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  CUTLASS_DEVICE void arrive_and_expect(unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Until the phase of this parity is over. A new barrier has just ended phase 1.
  CUTLASS_DEVICE void wait(unsigned phase) {
    asm volatile(
        "{ .reg .pred over;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra again; }" ::"r"(address()),
        "r"(phase)
        : "memory");
  }

  CUTLASS_DEVICE unsigned address() const { return shared_address(this); }
};

// Every thread calls this once the barriers are initialised, and before any is used.
template <int kClusterBlocks>
CUTLASS_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if constexpr (kClusterBlocks > 1) {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                     : "memory");
  }
}

// Starts to copy 4 or 16 bytes into shared memory. Where they do not exist, it writes zeros.
template <int kBytes>
CUTLASS_DEVICE void copy_async(unsigned to, void const* from, bool exists) {
#define EVT_COPY(opcode)                                                                   \
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; " opcode " [%0], [%1], %3, p; }" :: \
                   "r"(to), "l"(from), "r"(int{exists}), "n"(kBytes) : "memory")
  if constexpr (kBytes == 16) {
    EVT_COPY("cp.async.cg.shared.global.L2::128B");
  } else {
    EVT_COPY("cp.async.ca.shared.global");  // L1 keeps the neighbours, for the next stages.
  }
#undef EVT_COPY
}

CUTLASS_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Orders the accesses to shared memory that this thread has made or seen before later ones by TMA
// or wgmma.
CUTLASS_DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

CUTLASS_DEVICE void sync_warp_group(int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");  // 0 is __syncthreads's.
}

template <int kCount>
CUTLASS_DEVICE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
CUTLASS_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Four 8×8 matrices of 16-bit values, or two, between a warp's registers and shared memory. Lane i
// gives the address of line i % 8 of matrix i / 8.
// clang-format off
#define EVT_MOVE_MATRICES(kTransposes, prefix, suffix, ...)                               \
  if constexpr (kTransposes) {                                                            \
    asm volatile(prefix ".trans.m8n8.shared.b16 " suffix __VA_ARGS__ : "memory");         \
  } else {                                                                                \
    asm volatile(prefix ".m8n8.shared.b16 " suffix __VA_ARGS__ : "memory");               \
  }

template <bool kTransposes>
CUTLASS_DEVICE void load_matrices(unsigned from, uint32_t (&x)[4]) {
  EVT_MOVE_MATRICES(kTransposes, "ldmatrix.sync.aligned.x4", "{%0, %1, %2, %3}, [%4];",
                    : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(from))
}
template <bool kTransposes>
CUTLASS_DEVICE void load_matrices(unsigned from, uint32_t (&x)[2]) {
  EVT_MOVE_MATRICES(kTransposes, "ldmatrix.sync.aligned.x2", "{%0, %1}, [%2];",
                    : "=r"(x[0]), "=r"(x[1]) : "r"(from))
}
template <bool kTransposes>
CUTLASS_DEVICE void store_matrices(unsigned to, uint32_t const (&x)[4]) {
  EVT_MOVE_MATRICES(kTransposes, "stmatrix.sync.aligned.x4", "[%0], {%1, %2, %3, %4};",
                    : : "r"(to), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]))
}
template <bool kTransposes>
CUTLASS_DEVICE void store_matrices(unsigned to, uint32_t const (&x)[2]) {
  EVT_MOVE_MATRICES(kTransposes, "stmatrix.sync.aligned.x2", "[%0], {%1, %2};",
                    : : "r"(to), "r"(x[0]), "r"(x[1]))
}
// clang-format on

#undef EVT_MOVE_MATRICES

}  // namespace evt::sm90
