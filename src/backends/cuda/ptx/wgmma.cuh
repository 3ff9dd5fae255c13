// warpgroup.hpp's GEMMs on Hopper, as asynchronous wgmma instructions.
#pragma once

namespace smalt::cuda {

// wgmma reads shared memory through the asynchronous proxy. Each thread calls this after its stores
// to a tile, and before the barrier that precedes the GEMMs which read it.
SMALT_INLINE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// These two enclose a group of GEMMs. The fence orders earlier accesses to their registers.
SMALT_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SMALT_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the latest `Pending` of this warp's committed groups are unfinished.
template <int Pending>
SMALT_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// clang-format off
#define SMALT_ACCUM8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                        "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SMALT_ACCUM16(i) SMALT_ACCUM8(i), SMALT_ACCUM8(i + 8)
#define SMALT_ACCUM32(i) SMALT_ACCUM16(i), SMALT_ACCUM16(i + 16)
#define SMALT_ACCUM64(i) SMALT_ACCUM32(i), SMALT_ACCUM32(i + 32)
#define SMALT_ACCUM128(i) SMALT_ACCUM64(i), SMALT_ACCUM64(i + 64)
#define SMALT_SLOTS8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SMALT_SLOTS16 SMALT_SLOTS8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SMALT_SLOTS32 SMALT_SLOTS16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SMALT_SLOTS64 SMALT_SLOTS32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                                    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SMALT_SLOTS128 SMALT_SLOTS64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76" \
                                     ",%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89" \
                                     ",%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102" \
                                     ",%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115" \
                                     ",%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// One instruction, whose left operand is in shared memory or else in registers. s0 to s6 are the
// numbers of the asm operands that follow the accumulator's `count`.
#define SMALT_TYPED(type, n, count, s0, s1, s2, s3, s4, s5, s6)                                 \
  if constexpr (requires { left.encoded(); }) {                                                 \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %" #s0 ", 0;"                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                \
                 " {" SMALT_SLOTS##count "}, %" #s3 ", %" #s1 ", p, 1, 1, %" #s4 ", %" #s2 ";}" \
                 : SMALT_ACCUM##count(0)                                                        \
                 : "r"(u32{accumulate}), "l"(right.encoded()), "n"(int{Right::kTransposed}),    \
                   "l"(left.encoded()), "n"(int{Left::kTransposed}));                           \
  } else {                                                                                      \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %" #s0 ", 0;"                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                \
                 " {" SMALT_SLOTS##count "}, {%" #s3 ",%" #s4 ",%" #s5 ",%" #s6 "}, %" #s1      \
                 ", p, 1, 1, %" #s2 ";}"                                                        \
                 : SMALT_ACCUM##count(0)                                                        \
                 : "r"(u32{accumulate}), "l"(right.encoded()), "n"(int{Right::kTransposed}),    \
                   "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]));                     \
  }
#define SMALT_INSTRUCTION(n, ...)                    \
  if constexpr (kColumns == n && is_same<T, Half>) { \
    SMALT_TYPED("f16", n, __VA_ARGS__)               \
  } else if constexpr (kColumns == n) {              \
    SMALT_TYPED("bf16", n, __VA_ARGS__)              \
  }

// One step of 16 along K. N is a multiple of 16, and is covered by instructions whose widths are
// powers of two, the widest first.
template <class T, int N, class Left, class Right>
SMALT_INLINE void mma_k16(float* d, Left left, Right right, bool accumulate) {
  constexpr int kColumns = N >= 256 ? 256 : N >= 128 ? 128 : N >= 64 ? 64 : N >= 32 ? 32 : 16;
  SMALT_INSTRUCTION(16, 8, 8, 9, 10, 11, 12, 13, 14)
  SMALT_INSTRUCTION(32, 16, 16, 17, 18, 19, 20, 21, 22)
  SMALT_INSTRUCTION(64, 32, 32, 33, 34, 35, 36, 37, 38)
  SMALT_INSTRUCTION(128, 64, 64, 65, 66, 67, 68, 69, 70)
  SMALT_INSTRUCTION(256, 128, 128, 129, 130, 131, 132, 133, 134)
  if constexpr (N > kColumns) {
    mma_k16<T, N - kColumns>(d + kColumns / 2, left, right.advanced(kColumns, 0), accumulate);
  }
}
// clang-format on

}  // namespace smalt::cuda
