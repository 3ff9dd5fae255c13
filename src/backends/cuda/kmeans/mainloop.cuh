// The main loop of a GEMM whose two operands both stream through a pipeline in shared memory.
#pragma once

#include "backends/cuda/kmeans/arguments.cuh"
#include "backends/cuda/ptx/pipeline.cuh"

namespace smalt::cuda {

// Float16 copies, each in the TileLayout of its tiles.
struct HalfOperands {
  View<const kmeans::HalfBlock> rows;
  View<const kmeans::HalfBlock> centres;
  int row_tiles;
};

// A block of two warpgroups takes tiles of 128 rows in a grid-stride loop, and multiplies each by
// `CentreTiles` tiles of `Centres` centres in turn. K is the padded `Columns`, of which a pipeline
// stage holds `Chunk`. The pipeline runs on across tiles, so the next one loads during this one's
// epilogue. Unless `Block` is zero, the accumulator starts afresh after that many columns; see
// kmeans::half_bound.
template <int Columns, int Centres, int CentreTiles, int Chunk, int Stages, int Block = 0>
class Mainloop {
 public:
  SMALT_INLINE Mainloop(Group& group, const HalfOperands& operands)
      : operands_(operands),
        pipeline_(group),
        own_rows_(warpgroup_index() * kTileRows),
        blocks_(static_cast<int>(group.count())),
        tile_(static_cast<int>(group.index())) {
    // Prologue: fill the pipeline.
#pragma unroll 1
    for (int stage = 0; stage < Stages - 2; ++stage) load_stage();
  }

  // The loop over K, for the next pair of a tile of rows and a tile of centres.
  SMALT_INLINE void multiply_tiles(Accumulator<Centres>& scores) {
    if constexpr (Block == 0) {
      multiply_chunks<kChunks, kLastChunk>(scores);
    } else {
      constexpr int kPerBlock = Block / Chunk;
      constexpr int kWholeBlocks = (kChunks - 1) / kPerBlock;
      Accumulator<Centres> earlier{};
#pragma unroll 1
      for (int block = 0; block < kWholeBlocks; ++block) {
        multiply_chunks<kPerBlock, Chunk>(scores);
        SMALT_UNROLL
        for (int i = 0; i < Centres / 2; ++i) earlier.value[i] += scores.value[i];
      }
      multiply_chunks<kChunks - kWholeBlocks * kPerBlock, kLastChunk>(scores);
      SMALT_UNROLL
      for (int i = 0; i < Centres / 2; ++i) scores.value[i] += earlier.value[i];
    }
  }

 private:
  static constexpr int kRowsPerTile = TensorArguments::kRowsPerTile;
  static constexpr int kChunks = ceil_div(Columns, Chunk);
  static constexpr int kLastChunk = Columns - (kChunks - 1) * Chunk;
  static constexpr int kRowBytes = kRowsPerTile * Chunk * 2;

  using Copies =
      Pipeline<Stages, TensorArguments::stage_bytes(Centres, Chunk) - 16, kSearchThreads>;

  // Overwrites the accumulator with the product of `Count` stages. The last has `LastWidth`
  // columns.
  template <int Count, int LastWidth>
  SMALT_INLINE void multiply_chunks(Accumulator<Centres>& scores) {
    if constexpr (Count > 1) {
      multiply_stage<Chunk, true>(scores);
#pragma unroll 1
      for (int chunk = 1; chunk < Count - 1; ++chunk) multiply_stage<Chunk, false>(scores);
    }
    multiply_stage<LastWidth, Count == 1>(scores);
    wgmma_wait<0>();
    fence_registers(scores);
    pipeline_.consumer_release(in_use_);
  }

  // Issues the GEMM of one stage, which has `Width` columns. `First` overwrites the accumulator.
  template <int Width, bool First>
  SMALT_INLINE void multiply_stage(Accumulator<Centres>& scores) {
    const u32 stage = pipeline_.address(read_state_);
    pipeline_.consumer_wait(read_state_);
    wgmma_fence();
    warpgroup_gemm<Half, Width, !First>(
        scores,
        SmemDescriptor<kCoreMatrixBytes, kRowsPerTile * 16, false>{stage}.advanced(own_rows_, 0),
        SmemDescriptor<kCoreMatrixBytes, Centres * 16, false>{stage + kRowBytes});
    wgmma_commit();
    load_stage();
    // One GEMM stays in flight. Once the one before it is done, its stage can be refilled.
    if constexpr (!First) {
      wgmma_wait<1>();
      pipeline_.consumer_release(in_use_);
    }
    in_use_ = read_state_.stage;
    read_state_.advance();
  }

  // The producer's step: starts the copies for one stage, unless all tiles have been loaded.
  SMALT_INLINE void load_stage() {
    if (Copies::is_producer() && tile_ < operands_.row_tiles) {
      constexpr int kBlocks = Columns / 8;
      const int block = chunk_ * (Chunk / 8);
      const int bytes = 2 * (chunk_ == kChunks - 1 ? kLastChunk : Chunk);
      pipeline_.producer_acquire(write_state_);
      pipeline_.copy(write_state_, 0,
                     &operands_.rows[(i64{tile_} * kBlocks + block) * kRowsPerTile],
                     kRowsPerTile * bytes);
      // If a whole number of sweeps over the centres fills the ring, a stage gets the same
      // centres every time, and they need loading only once.
      const bool kept = has_wrapped_ && Stages % (kChunks * CentreTiles) == 0;
      if (!kept) {
        pipeline_.copy(write_state_, kRowBytes,
                       &operands_.centres[(i64{centre_tile_} * kBlocks + block) * Centres],
                       Centres * bytes);
      }
      pipeline_.expect_bytes(write_state_, (kRowsPerTile + (kept ? 0 : Centres)) * bytes);
      write_state_.advance();
      has_wrapped_ |= write_state_.phase != 0;
      // Advance through the chunks of K, then the tiles of centres, then the tiles of rows.
      if (kChunks == 1 || ++chunk_ == kChunks) {
        chunk_ = 0;
        if (CentreTiles == 1 || ++centre_tile_ == CentreTiles) {
          centre_tile_ = 0;
          tile_ += blocks_;
        }
      }
    }
    pipeline_.producer_commit();
  }

  HalfOperands operands_;
  Copies pipeline_;
  int own_rows_;
  int blocks_;
  typename Copies::State read_state_;
  u32 in_use_ = 0;  // The stage that the GEMM in flight reads.
  typename Copies::State write_state_;
  bool has_wrapped_ = false;
  // What the producer loads next.
  int tile_;
  int centre_tile_ = 0;
  int chunk_ = 0;
};

}  // namespace smalt::cuda
