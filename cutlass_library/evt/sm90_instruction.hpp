// The wgmma instruction that spans an SM90 tile's width.
//
// CuTe has those of 160 and 224 columns only among its extended shapes, whose headers make a build
// three quarters longer. So these two are written out here, for 16-bit operands.
#pragma once

#include <cute/tensor.hpp>

namespace evt::sm90 {

template <class Op_>
struct StockInstruction {
  using Op = Op_;

  // `a` and `b` hold a descriptor each. Without `adds`, the sums start from zero.
  template <class A, class B, class Sums>
  CUTLASS_DEVICE static void issue(A const& a, B const& b, Sums&& sums, bool adds) {
    cute::MMA_Atom<Op> atom;
    atom.accumulate_ = cute::GMMA::ScaleOut(adds);
    atom.call(a, b, sums);
  }
};

// clang-format off
#define EVT_SUMS_0_TO_79 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19," \
  "%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39," \
  "%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59," \
  "%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define EVT_SUMS_80_TO_111 \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99," \
  "%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define EVT_4(i) "+f"(sums(i)), "+f"(sums(i + 1)), "+f"(sums(i + 2)), "+f"(sums(i + 3))
#define EVT_16(i) EVT_4(i), EVT_4(i + 4), EVT_4(i + 8), EVT_4(i + 12)
#define EVT_80 EVT_16(0), EVT_16(16), EVT_16(32), EVT_16(48), EVT_16(64)
#define EVT_INPUTS \
  "l"(uint64_t(a(0))), "l"(uint64_t(b(0))), "r"(int(adds)), "n"(int(kMajorA)), "n"(int(kMajorB))
#define EVT_WGMMA(types)                                                                      \
  if constexpr (kColumns == 160) {                                                            \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %82, 0;"                                     \
                 "wgmma.mma_async.sync.aligned.m64n160k16.f32." types                         \
                 " {" EVT_SUMS_0_TO_79 "}, %80, %81, p, 1, 1, %83, %84; }"                    \
                 : EVT_80 : EVT_INPUTS);                                                      \
  } else {                                                                                    \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %114, 0;"                                    \
                 "wgmma.mma_async.sync.aligned.m64n224k16.f32." types                         \
                 " {" EVT_SUMS_0_TO_79 "," EVT_SUMS_80_TO_111 "}, %112, %113, p, 1, 1, %115, %116; }" \
                 : EVT_80, EVT_16(80), EVT_16(96) : EVT_INPUTS);                              \
  }
// clang-format on

template <class Element, int kColumns, cute::GMMA::Major kMajorA, cute::GMMA::Major kMajorB>
struct OwnInstruction {
  static_assert(sizeof(Element) == 2 && (kColumns == 160 || kColumns == 224));
  using Op = OwnInstruction;

  template <class A, class B, class Sums>
  CUTLASS_DEVICE static void issue(A const& a, B const& b, Sums&& sums, bool adds) {
    if constexpr (std::is_same_v<Element, cutlass::half_t>) {
      EVT_WGMMA("f16.f16")
    } else {
      EVT_WGMMA("bf16.bf16")
    }
  }
};

#undef EVT_WGMMA
#undef EVT_INPUTS
#undef EVT_80
#undef EVT_16
#undef EVT_4
#undef EVT_SUMS_80_TO_111
#undef EVT_SUMS_0_TO_79

// A and B are the operands' loaders.
template <class A, class B, class Sum, class TileShape>
auto select_instruction() {
  constexpr int kColumns = cute::size<1>(TileShape{});
  if constexpr (kColumns == 160 || kColumns == 224) {
    return OwnInstruction<typename A::Mma, kColumns, A::kMajor, B::kMajor>{};
  } else {
    return StockInstruction<decltype(cute::GMMA::ss_op_selector<typename A::Mma, typename B::Mma, Sum,
                                                                TileShape, A::kMajor, B::kMajor>())>{};
  }
}

}  // namespace evt::sm90

namespace cute {

// The layouts, from which CUTLASS derives those of the descriptors and the accumulators.
template <class Element, int kColumns, GMMA::Major kMajorA, GMMA::Major kMajorB>
struct MMA_Traits<evt::sm90::OwnInstruction<Element, kColumns, kMajorA, kMajorB>> {
  using ValTypeA = Element;
  using ValTypeB = Element;
  using ValTypeC = float;
  using ValTypeD = float;
  using FrgTypeA = GMMA::smem_desc<kMajorA>;
  using FrgTypeB = GMMA::smem_desc<kMajorB>;
  using Shape_MNK = Shape<_64, Int<kColumns>, _16>;
  using ThrID = Layout<_128>;
  using ALayout = GMMA::ABLayout<64, 16>;
  using BLayout = GMMA::ABLayout<kColumns, 16>;
  using CLayout = GMMA::CLayout_64xN<kColumns>;
};

}  // namespace cute
