// The search on tensor cores for centres of any number and length, which it streams.
#pragma once

#include "backends/cuda/kernels/kmeans_ring.hpp"
#include "backends/cuda/kernels/kmeans_sieve.hpp"

namespace smalt::cuda {

// A block takes tiles of 128 rows, and for each streams all the centres past it, `Centres` at a
// time and `Chunk` of their `Columns` to a stage.
template <int Columns, int Centres, int CentreTiles, int Chunk, int Stages>
struct StreamedSearch : TensorArguments {
  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(progress)) return;
    Pipeline pipeline(group, *this);
    Sieve<Centres, CentreTiles> sieve(*this);

    // The facts of the next tile's rows are read while this one is scored.
    auto next = sieve.facts(first_row(blockIdx.x));
    for (int tile = blockIdx.x; tile < row_tiles; tile += gridDim.x) {
      const auto own = next;
      next = sieve.facts(first_row(min(tile + static_cast<int>(gridDim.x), row_tiles - 1)));
      sieve.sift(first_row(tile), own, [&](Accumulator<Centres>& scores, int /*tile*/) {
        pipeline.multiply_tiles(scores);
      });
    }
    sieve.finish();
  }

 private:
  static constexpr int kChunks = ceil_div(Columns, Chunk);
  static constexpr int kLastChunk = Columns - (kChunks - 1) * Chunk;
  static constexpr int kRowBytes = kRowsPerTile * Chunk * 2;

  class Pipeline {
   public:
    SMALT_INLINE Pipeline(Group& group, const TensorArguments& arguments)
        : arguments_(arguments), ring_(group), own_rows_(warpgroup_index() * kTileRows) {
#pragma unroll 1
      for (int stage = 0; stage < Stages - 2; ++stage) fill();
    }

    SMALT_INLINE void multiply_tiles(Accumulator<Centres>& scores) {
      if constexpr (kChunks > 1) {
        step<Chunk, true>(scores);
#pragma unroll 1
        for (int chunk = 1; chunk < kChunks - 1; ++chunk) step<Chunk, false>(scores);
      }
      step<kLastChunk, kChunks == 1>(scores);
      wgmma_wait<0>();
      fence_registers(scores);
      ring_.release(in_use_);
    }

   private:
    using Stream = Ring<Stages, stage_bytes(Centres, Chunk) - 16, kSearchThreads>;

    template <int Width, bool First>
    SMALT_INLINE void step(Accumulator<Centres>& scores) {
      const u32 stage = ring_.address(reading_);
      ring_.await_full(reading_);
      wgmma_fence();
      warpgroup_gemm<Half, Width, !First>(
          scores,
          SmemDescriptor<kCoreMatrixBytes, kRowsPerTile * 16, false>{stage}.advanced(own_rows_, 0),
          SmemDescriptor<kCoreMatrixBytes, Centres * 16, false>{stage + kRowBytes});
      wgmma_commit();
      fill();
      if constexpr (!First) {
        wgmma_wait<1>();
        ring_.release(in_use_);
      }
      in_use_ = reading_.stage;
      reading_.advance();
    }

    SMALT_INLINE void fill() {
      if (Stream::is_filler() && tile_ < arguments_.row_tiles) {
        constexpr int kBlocks = Columns / 8;
        const int block = chunk_ * (Chunk / 8);
        const int bytes = 2 * (chunk_ == kChunks - 1 ? kLastChunk : Chunk);
        ring_.await_empty(filling_);
        ring_.copy(filling_, 0, &arguments_.rows[(i64{tile_} * kBlocks + block) * kRowsPerTile],
                   kRowsPerTile * bytes);
        // If the centres go evenly into the ring, each stage already has the ones it needs.
        const bool kept = has_lapped_ && Stages % (kChunks * CentreTiles) == 0;
        if (!kept) {
          ring_.copy(filling_, kRowBytes,
                     &arguments_.centres[(i64{centre_tile_} * kBlocks + block) * Centres],
                     Centres * bytes);
        }
        ring_.expect(filling_, (kRowsPerTile + (kept ? 0 : Centres)) * bytes);
        filling_.advance();
        has_lapped_ |= filling_.lap != 0;
        if (kChunks == 1 || ++chunk_ == kChunks) {
          chunk_ = 0;
          if (CentreTiles == 1 || ++centre_tile_ == CentreTiles) {
            centre_tile_ = 0;
            tile_ += gridDim.x;
          }
        }
      }
      ring_.end_fill();
    }

    const TensorArguments& arguments_;
    Stream ring_;
    int own_rows_;
    typename Stream::Place reading_;
    u32 in_use_ = 0;
    typename Stream::Place filling_;
    bool has_lapped_ = false;
    int tile_ = blockIdx.x;
    int centre_tile_ = 0;
    int chunk_ = 0;
  };

  static SMALT_INLINE u32 first_row(int tile) {
    return tile * u32{kRowsPerTile} + threadIdx.x / 32 * kRowsPerWarp;
  }
};

}  // namespace smalt::cuda
