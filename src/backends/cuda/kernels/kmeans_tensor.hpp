// The search for many columns: tensor cores score float16 copies, and rows that are in doubt or
// have changed cluster go on a list for kmeans::SettleShortlists.
#pragma once

#include "backends/cuda/kernels/kmeans_ring.hpp"
#include "backends/cuda/kernels/kmeans_warp.hpp"

namespace smalt::cuda {

// The copies lie in global memory as the products want them in shared memory, so that any run of a
// tile's columns is one contiguous copy: [tile][block of 8 columns][point].
template <int Points>
struct TileLayout {
  static SMALT_INLINE i64 block(i64 point, int block, int blocks) {
    return (point / Points * blocks + block) * Points + point % Points;
  }
};

// Centres are also shuffled within each 64, so that a thread's scores are of 16 consecutive ones.
template <int Points>
struct CentreLayout {
  static SMALT_INLINE i64 block(i64 centre, int block, int blocks) {
    const i64 place = centre / 64 * 64 + centre % 16 / 2 * 8 + centre % 64 / 16 * 2 + centre % 2;
    return TileLayout<Points>::block(place, block, blocks);
  }
};

// A block takes tiles of 128 rows, and for each streams all the centres past it, `Centres` at a
// time and `Chunk` of their `Columns` to a stage.
template <int Columns, int Centres, int CentreTiles, int Chunk, int Stages>
struct TensorSearch : TensorArguments {
  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(progress)) return;
    Pipeline pipeline(group, *this);
    const kmeans::CentreExtremes<float> most{extremes[0], extremes[1]};
    const i64 list = group.index() * kSearchWarps + group.rank() / 32;
    u32* const entries = lists.words.data() + list * lists.capacity;
    int listed = 0;

    // The facts of the next tile's rows are read while this one is scored.
    RowFacts next = facts(blockIdx.x);
    for (int tile = blockIdx.x; tile < row_tiles; tile += gridDim.x) {
      const RowFacts own = next;
      next = facts(min(tile + static_cast<int>(gridDim.x), row_tiles - 1));
      Row contenders[2];
#pragma unroll 1
      for (int centre_tile = 0; centre_tile < CentreTiles; ++centre_tile) {
        Sums<Centres> scores;
        pipeline.multiply_tiles(scores);
        sift(scores, centre_tile, contenders);
      }
      listed = list_open_rows(upper_row(tile), own, contenders, most, entries, listed);
    }
    if (lane() == 0) lists.lengths[list] = listed;
  }

 private:
  using Row = Contenders<float, kSlots, kParts, 3>;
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

    SMALT_INLINE void multiply_tiles(Sums<Centres>& scores) {
      if constexpr (kChunks > 1) {
        step<Chunk, true>(scores);
#pragma unroll 1
        for (int chunk = 1; chunk < kChunks - 1; ++chunk) step<Chunk, false>(scores);
      }
      step<kLastChunk, kChunks == 1>(scores);
      await_products<0>();
      pin(scores);
      ring_.release(in_use_);
    }

   private:
    using Stream = Ring<Stages, stage_bytes(Centres, Chunk) - 16, kSearchThreads>;

    template <int Width, bool First>
    SMALT_INLINE void step(Sums<Centres>& scores) {
      const u32 stage = ring_.address(reading_);
      ring_.await_full(reading_);
      begin_products();
      multiply<Half, Width, !First>(
          scores, Operand<kCoreBytes, kRowsPerTile * 16, false>{stage}.advanced(own_rows_, 0),
          Operand<kCoreBytes, Centres * 16, false>{stage + kRowBytes});
      commit_products();
      fill();
      if constexpr (!First) {
        await_products<1>();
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

  // Four lanes share an upper row and the lower one 8 on. Odd lanes find the lower's threshold.
  struct RowFacts {
    kmeans::RowRounding rounding;
    i32 labels[2];
  };

  static SMALT_INLINE u32 upper_row(int tile) {
    return tile * u32{kRowsPerTile} + threadIdx.x / 32 * kRowsPerWarp + lane() / 4;
  }

  SMALT_INLINE RowFacts facts(int tile) const {
    const u32 row = upper_row(tile);
    const auto last = static_cast<u32>(labels.size() - 1);
    return {roundings[row + lane() % 2 * 8], {labels[min(row, last)], labels[min(row + 8, last)]}};
  }

  static SMALT_INLINE void sift(const Sums<Centres>& scores, int centre_tile,
                                Row (&contenders)[2]) {
    constexpr int kRuns = Centres / (kSlots * kParts);
    SMALT_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      SMALT_UNROLL
      for (int half = 0; half < 2; ++half) {
        SMALT_UNROLL
        for (int slot = 0; slot < kSlots; ++slot) {
          contenders[half].see(slot, scores.value[(run * 8 + slot / 2) * 4 + 2 * half + slot % 2]);
        }
        contenders[half].end_run(centre_tile * kRuns + run);
      }
    }
  }

  SMALT_INLINE int list_open_rows(u32 upper, const RowFacts& facts, const Row (&contenders)[2],
                                  kmeans::CentreExtremes<float> most, u32* entries,
                                  int listed) const {
    const bool odd = lane() % 2 != 0;
    float best = odd ? contenders[1].best() : contenders[0].best();
    best = fminf(best, __shfl_xor_sync(~0U, odd ? contenders[0].best() : contenders[1].best(), 1));
    best = fminf(best, __shfl_xor_sync(~0U, best, 2));
    const float own = bound.threshold(best, facts.rounding.norm, facts.rounding.residual, most);
    const float other = __shfl_xor_sync(~0U, own, 1);

    const int part = lane() % kParts;
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 row = upper + 8 * half;
      const float limit = odd == (half == 1) ? own : other;
      const u32 slots = contenders[half].surviving_slots(limit);
      u32 open =
          __ballot_sync(~0U, (row < static_cast<u32>(labels.size())) &
                                 contenders[half].disputes(facts.labels[half], part, slots, limit));
      if (open == 0) continue;
      open = (open | open >> 1 | open >> 2 | open >> 3) & 0x11111111U;  // A bit for each row.
      if ((open >> (lane() - part) & 1) != 0) {
        u32* entry = entries + i64{listed + votes_before(open, lane() - part)} * Entry::kWords;
        if (part == 0) entry[0] = row;
        entry[1 + part] = contenders[half].word(slots, limit);
      }
      listed += __popc(open);
    }
    return listed;
  }
};

}  // namespace smalt::cuda
