// A ring of stages in shared memory, filled by asynchronous copies from global memory.
//
// For each step, fillers call await_empty, copy and expect, and then everyone calls end_fill. They
// stay Stages - 2 steps ahead of await_full, so that they seldom wait for a slower warp's release.
#pragma once

#include "backends/cuda/kernels/warpgroup.hpp"

namespace smalt::cuda {

// A stage, and whether the ring has gone round an odd number of times.
template <int Stages>
struct RingPlace {
  u32 stage = 0;
  u32 lap = 0;

  SMALT_INLINE void advance() {
    if (++stage != Stages) return;
    stage = 0;
    lap ^= 1;
  }
};

#ifdef SMALT_WGMMA

// One thread starts bulk copies. Each stage has a barrier for being full and one for being empty.
template <int Stages, int StageBytes, int Threads>
class Ring {
 public:
  using Place = RingPlace<Stages>;

  SMALT_INLINE explicit Ring(Group& group)
      : stages_(shared_address(group.scratch<u8>(Stages * (StageBytes + 16)).data())) {
    if (group.rank() < Stages) {
      initialise(full(group.rank()), 1);
      initialise(empty(group.rank()), Threads / 32);
    }
    fence_async_proxy();
    group.barrier();
  }

  static SMALT_INLINE bool is_filler() { return threadIdx.x == 0; }
  SMALT_INLINE u32 address(Place place) const { return stages_ + place.stage * StageBytes; }

  // A fresh barrier counts as having completed the lap before the first.
  SMALT_INLINE void await_empty(Place place) const { await(empty(place.stage), place.lap ^ 1); }
  SMALT_INLINE void copy(Place place, int offset, const void* from, int bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(address(place) + offset),
        "l"(from), "r"(bytes), "r"(full(place.stage))
        : "memory");
  }
  SMALT_INLINE void expect(Place place, int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(place.stage)),
                 "r"(bytes)
                 : "memory");
  }
  static SMALT_INLINE void end_fill() { __syncwarp(); }

  SMALT_INLINE void await_full(Place place) const {
    await(full(place.stage), place.lap);
    __syncwarp();
  }
  SMALT_INLINE void release(u32 stage) const {
    if (lane() != 0) return;
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty(stage)) : "memory");
  }

 private:
  SMALT_INLINE u32 full(u32 stage) const { return stages_ + Stages * StageBytes + 16 * stage; }
  SMALT_INLINE u32 empty(u32 stage) const { return full(stage) + 8; }

  static SMALT_INLINE void initialise(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }
  static SMALT_INLINE void await(u32 barrier, u32 lap) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::
            "r"(barrier),
        "r"(lap)
        : "memory");
  }

  u32 stages_;
};

#else

// Every thread copies, and the block's barrier in await_full also frees the earlier stages.
template <int Stages, int StageBytes, int Threads>
class Ring {
 public:
  using Place = RingPlace<Stages>;

  SMALT_INLINE explicit Ring(Group& group)
      : stages_(shared_address(group.scratch<u8>(Stages * StageBytes).data())) {}

  static constexpr bool is_filler() { return true; }
  SMALT_INLINE u32 address(Place place) const { return stages_ + place.stage * StageBytes; }

  static SMALT_INLINE void await_empty(Place /*place*/) {}
  SMALT_INLINE void copy(Place place, int offset, const void* from, int bytes) const {
    for (int at = threadIdx.x * 16; at < bytes; at += Threads * 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address(place) + offset + at),
                   "l"(static_cast<const u8*>(from) + at)
                   : "memory");
    }
  }
  static SMALT_INLINE void expect(Place /*place*/, int /*bytes*/) {}
  static SMALT_INLINE void end_fill() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  static SMALT_INLINE void await_full(Place /*place*/) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Stages - 3) : "memory");
    __syncthreads();
  }
  static SMALT_INLINE void release(u32 /*stage*/) {}

 private:
  u32 stages_;
};

#endif

}  // namespace smalt::cuda
