// A multi-stage pipeline: a ring of buffers in shared memory, filled by asynchronous copies from
// global memory. Hopper uses TMA and mbarriers, and earlier GPUs use cp.async, behind one
// interface.
//
// - To fill a stage, producers call producer_acquire, copy and expect_bytes. Then every thread
//   calls producer_commit.
// - To use a stage, every thread calls consumer_wait, and consumer_release once its GEMM has read
//   it.
//
// Producers are consumers too. They run Stages - 2 stages ahead, so that they seldom have to wait
// for a slower warp's release.
#pragma once

#include "backends/cuda/ptx/warpgroup.cuh"

namespace smalt::cuda {

// A position in the ring: a stage, and the phase parity of its mbarriers, which flips at each wrap.
template <int Stages>
struct PipelineState {
  u32 stage = 0;
  u32 phase = 0;

  SMALT_INLINE void advance() {
    if (++stage != Stages) return;
    stage = 0;
    phase ^= 1;
  }
};

#ifdef SMALT_WGMMA

// Thread 0 is the producer, and issues TMA bulk copies. Each stage has two mbarriers. `full`
// completes when the producer has arrived and the bytes that it announced have landed, and `empty`
// when one lane of every warp has arrived.
template <int Stages, int StageBytes, int Threads>
class Pipeline {
 public:
  using State = PipelineState<Stages>;

  SMALT_INLINE explicit Pipeline(Group& group)
      : stages_(shared_address(group.scratch<u8>(Stages * (StageBytes + 16)).data())) {
    if (group.rank() < Stages) {
      initialise(full(group.rank()), 1);
      initialise(empty(group.rank()), Threads / 32);
    }
    fence_async_proxy();
    group.barrier();
  }

  static SMALT_INLINE bool is_producer() { return threadIdx.x == 0; }
  SMALT_INLINE u32 address(State state) const { return stages_ + state.stage * StageBytes; }

  // Waits for the release in the previous phase. On a fresh mbarrier that wait returns at once.
  SMALT_INLINE void producer_acquire(State state) const {
    await(empty(state.stage), state.phase ^ 1);
  }
  SMALT_INLINE void copy(State state, int offset, const void* from, int bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(address(state) + offset),
        "l"(from), "r"(bytes), "r"(full(state.stage))
        : "memory");
  }
  SMALT_INLINE void expect_bytes(State state, int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(state.stage)),
                 "r"(bytes)
                 : "memory");
  }
  static SMALT_INLINE void producer_commit() { __syncwarp(); }

  SMALT_INLINE void consumer_wait(State state) const {
    await(full(state.stage), state.phase);
    __syncwarp();
  }
  SMALT_INLINE void consumer_release(u32 stage) const {
    if (lane() != 0) return;
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty(stage)) : "memory");
  }

 private:
  SMALT_INLINE u32 full(u32 stage) const { return stages_ + Stages * StageBytes + 16 * stage; }
  SMALT_INLINE u32 empty(u32 stage) const { return full(stage) + 8; }

  static SMALT_INLINE void initialise(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }
  static SMALT_INLINE void await(u32 barrier, u32 phase) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::
            "r"(barrier),
        "r"(phase)
        : "memory");
  }

  u32 stages_;
};

#else

// Every thread is a producer, and each stage is one cp.async group. There are no mbarriers: the
// __syncthreads in consumer_wait also shows that every warp has finished with the stage to be
// filled next.
template <int Stages, int StageBytes, int Threads>
class Pipeline {
 public:
  using State = PipelineState<Stages>;

  SMALT_INLINE explicit Pipeline(Group& group)
      : stages_(shared_address(group.scratch<u8>(Stages * StageBytes).data())) {}

  static constexpr bool is_producer() { return true; }
  SMALT_INLINE u32 address(State state) const { return stages_ + state.stage * StageBytes; }

  static SMALT_INLINE void producer_acquire(State /*state*/) {}
  SMALT_INLINE void copy(State state, int offset, const void* from, int bytes) const {
    for (int at = threadIdx.x * 16; at < bytes; at += Threads * 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address(state) + offset + at),
                   "l"(static_cast<const u8*>(from) + at)
                   : "memory");
    }
  }
  static SMALT_INLINE void expect_bytes(State /*state*/, int /*bytes*/) {}
  static SMALT_INLINE void producer_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Stages - 2 groups are in flight, and this needs the oldest.
  static SMALT_INLINE void consumer_wait(State /*state*/) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Stages - 3) : "memory");
    __syncthreads();
  }
  static SMALT_INLINE void consumer_release(u32 /*stage*/) {}

 private:
  u32 stages_;
};

#endif

}  // namespace smalt::cuda
