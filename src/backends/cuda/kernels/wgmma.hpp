// Hopper's half of warpgroup.hpp.
#pragma once

namespace smalt::cuda {

// Each thread calls this between its stores to a tile and the barrier before products read it.
SMALT_INLINE void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

SMALT_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SMALT_INLINE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// Waits until at most `Pending` of this warp's latest commits are unfinished.
template <int Pending>
SMALT_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// clang-format off
#define SMALT_SUMS8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                       "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SMALT_SUMS16(i) SMALT_SUMS8(i), SMALT_SUMS8(i + 8)
#define SMALT_SUMS32(i) SMALT_SUMS16(i), SMALT_SUMS16(i + 16)
#define SMALT_SUMS64(i) SMALT_SUMS32(i), SMALT_SUMS32(i + 32)
#define SMALT_SUMS128(i) SMALT_SUMS64(i), SMALT_SUMS64(i + 64)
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

// s0 to s6 are the numbers of the operands that follow the sums.
#define SMALT_TYPED(type, n, count, s0, s1, s2, s3, s4, s5, s6)                                    \
  if constexpr (requires { left.descriptor(); }) {                                                 \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %" #s0 ", 0;"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                   \
                 " {" SMALT_SLOTS##count "}, %" #s3 ", %" #s1 ", p, 1, 1, %" #s4 ", %" #s2 ";}"    \
                 : SMALT_SUMS##count(0)                                                            \
                 : "r"(u32{accumulate}), "l"(right.descriptor()), "n"(int{Right::kTransposed}),    \
                   "l"(left.descriptor()), "n"(int{Left::kTransposed}));                           \
  } else {                                                                                         \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %" #s0 ", 0;"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                   \
                 " {" SMALT_SLOTS##count "}, {%" #s3 ",%" #s4 ",%" #s5 ",%" #s6 "}, %" #s1         \
                 ", p, 1, 1, %" #s2 ";}"                                                           \
                 : SMALT_SUMS##count(0)                                                            \
                 : "r"(u32{accumulate}), "l"(right.descriptor()), "n"(int{Right::kTransposed}),    \
                   "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]));                        \
  }
#define SMALT_INSTRUCTION(n, ...)                                        \
  if constexpr (kColumns == n && is_same<T, Half>) {                     \
    SMALT_TYPED("f16", n, __VA_ARGS__)                                   \
  } else if constexpr (kColumns == n) {                                  \
    SMALT_TYPED("bf16", n, __VA_ARGS__)                                  \
  }

// One step of 16 along the summed dimension. N is a multiple of 16.
template <class T, int N, class Left, class Right>
SMALT_INLINE void multiply_step(float* d, Left left, Right right, bool accumulate) {
  constexpr int kColumns = N >= 256 ? 256 : N >= 128 ? 128 : N >= 64 ? 64 : N >= 32 ? 32 : 16;
  SMALT_INSTRUCTION(16, 8, 8, 9, 10, 11, 12, 13, 14)
  SMALT_INSTRUCTION(32, 16, 16, 17, 18, 19, 20, 21, 22)
  SMALT_INSTRUCTION(64, 32, 32, 33, 34, 35, 36, 37, 38)
  SMALT_INSTRUCTION(128, 64, 64, 65, 66, 67, 68, 69, 70)
  SMALT_INSTRUCTION(256, 128, 128, 129, 130, 131, 132, 133, 134)
  if constexpr (N > kColumns) {
    multiply_step<T, N - kColumns>(d + kColumns / 2, left, right.advanced(kColumns, 0), accumulate);
  }
}
// clang-format on

}  // namespace smalt::cuda
