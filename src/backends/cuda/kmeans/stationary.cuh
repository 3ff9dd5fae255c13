// The tensor-core search for many centres of moderate length. Rows stay in registers while all the
// centres stream past them through shared memory. With so short a K, streaming the rows too would
// ask more of the L2 cache than it can give.
#pragma once

#include "backends/cuda/kmeans/epilogue.cuh"
#include "backends/cuda/ptx/pipeline.cuh"

namespace smalt::cuda {

// A persistent kernel. Each of a block's warpgroups takes 64 rows at a time, and a pipeline stage
// holds a whole tile of centres. The warpgroups drift apart by up to two stages, so one's epilogue
// overlaps the others' GEMMs. The rows' copy is in TileLayout<16>.
template <int Columns, int Centres, int CentreTiles, int Warpgroups, int Stages>
struct StationarySearch : TensorArguments {
  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(progress)) return;
    const u32 end = row_tiles * u32{kRowsPerTile};
    const u32 step = static_cast<u32>(group.count()) * kRowsPerBlock;
    const u32 start = static_cast<u32>(group.index()) * kRowsPerBlock;

    // The producer sends all the tiles of centres round, once for each of this block's sweeps.
    Copies pipeline(group);
    typename Copies::State read_state;
    typename Copies::State write_state;
    u32 sweeps_left = start < end ? ceil_div(end - start, step) : 0;
    int next_tile = 0;
    const auto load_stage = [&] {
      if (Copies::is_producer() && sweeps_left > 0) {
        pipeline.producer_acquire(write_state);
        pipeline.copy(write_state, 0, &centres[i64{next_tile} * Centres * Columns / 8],
                      kStageBytes);
        pipeline.expect_bytes(write_state, kStageBytes);
        write_state.advance();
        if (++next_tile == CentreTiles) {
          next_tile = 0;
          --sweeps_left;
        }
      }
      pipeline.producer_commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < Stages - 2; ++stage) load_stage();

    // A warp whose rows lie past the end must still release every stage, so it repeats the last.
    FilterEpilogue<Centres, CentreTiles> epilogue(group, *this);
    const u32 own = threadIdx.x / 32 * kRowsPerWarp;
    const auto within = [&](u32 first) { return min(first + own, end - kRowsPerWarp); };
    Fragment<Columns> values = load_fragments<Columns>(rows, within(start));
    auto next = epilogue.inputs(within(start));
    for (u32 first = start; first < end; first += step) {
      const auto inputs = next;
      next = epilogue.inputs(within(first + step));
      epilogue.filter_rows(first + own, inputs, [&](Accumulator<Centres>& scores, int tile) {
        pipeline.consumer_wait(read_state);
        fence_registers(values);
        wgmma_fence();
        warpgroup_gemm<Half, Columns, false>(
            scores, values,
            SmemDescriptor<kCoreMatrixBytes, Centres * 16, false>{pipeline.address(read_state)});
        wgmma_commit();
        load_stage();
        wgmma_wait<0>();
        fence_registers(scores);
        fence_registers(values);
        pipeline.consumer_release(read_state.stage);
        read_state.advance();
        // The next rows load during the last epilogue.
        if (tile == CentreTiles - 1) values = load_fragments<Columns>(rows, within(first + step));
      });
    }
    epilogue.finish();
  }

 private:
  static constexpr u32 kRowsPerBlock = Warpgroups * kTileRows;
  static constexpr int kStageBytes = Centres * Columns * 2;
  using Copies = Pipeline<Stages, kStageBytes, Warpgroups * kWarpgroupSize>;
};

}  // namespace smalt::cuda
