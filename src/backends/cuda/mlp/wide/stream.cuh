// The loop over K of a GEMM whose operands stream through shared memory.
#pragma once

#include "backends/cuda/mlp/wide/arguments.cuh"
#include "backends/cuda/ptx/pipeline.cuh"

namespace smalt::cuda {

// `Source` says what to load: done(), and next(copy), which calls copy(offset in the stage, source,
// bytes) for each piece of the next stage. The pipeline runs on across GEMMs, so the next one's
// operands load during this one's epilogue.
template <int Stages, int StageBytes, class Source>
class OperandStream {
 public:
  SMALT_INLINE OperandStream(Group& group, const Source& source)
      : source_(source), pipeline_(group) {
#pragma unroll 1
    for (int stage = 0; stage < Stages - 2; ++stage) load_stage();
  }

  // Calls issue(the stage's address), which issues GEMMs, and leaves those in flight.
  template <class Issue>
  SMALT_INLINE void multiply(const Issue& issue) {
    pipeline_.consumer_wait(read_);
    issue(pipeline_.address(read_));
    wgmma_commit();
    load_stage();
    wgmma_wait<1>();
    release();
    in_use_ = read_.stage;
    read_.advance();
  }

  SMALT_INLINE void finish() {
    wgmma_wait<0>();
    release();
    in_use_ = kNone;
  }

 private:
  using Copies = Pipeline<Stages, StageBytes, kWideThreads>;
  static constexpr u32 kNone = ~0U;

  SMALT_INLINE void release() const {
    if (in_use_ != kNone) pipeline_.consumer_release(in_use_);
  }

  SMALT_INLINE void load_stage() {
    if (Copies::is_producer() && !source_.done()) {
      pipeline_.producer_acquire(write_);
      int total = 0;
      source_.next([&](int offset, const u8* from, int bytes) {
        pipeline_.copy(write_, offset, from, bytes);
        total += bytes;
      });
      pipeline_.expect_bytes(write_, total);
      write_.advance();
    }
    pipeline_.producer_commit();
  }

  Source source_;
  Copies pipeline_;
  typename Copies::State read_;
  typename Copies::State write_;
  u32 in_use_ = kNone;  // The stage that the GEMM in flight reads.
};

}  // namespace smalt::cuda
