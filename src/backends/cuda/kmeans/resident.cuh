// The tensor-core search for centres that all fit in shared memory. They are the GEMM's B operand,
// and are loaded once. Rows are its A operand, and go straight from global memory to register
// fragments, so after the prologue no warpgroup waits for another.
#pragma once

#include "backends/cuda/kmeans/epilogue.cuh"

namespace smalt::cuda {

// A persistent kernel: each warpgroup takes 64 rows at a time, in a grid-stride loop. `Columns` is
// the padded K. The rows' copy is in TileLayout<16>, a tile for each warp.
template <int Columns, int Centres, int CentreTiles>
struct ResidentSearch : TensorArguments {
  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(progress)) return;

    // Prologue: copy all the centres to shared memory.
    const View<kmeans::HalfBlock> staged = group.scratch<kmeans::HalfBlock>(centres.size());
    for (const int at : group.each(CentreTiles * Centres * kBlocks)) staged[at] = centres[at];
    fence_async_proxy();
    group.barrier();
    const u32 first_tile = shared_address(staged.data());

    Epilogue epilogue(group, *this);
    const auto block = static_cast<u32>(group.index());
    const auto blocks = static_cast<u32>(group.count());
    const u32 end = row_tiles * u32{kRowsPerTile};
    const u32 step = blocks * (blockDim.x / kWarpgroupSize) * kTileRows;
    const u32 own = warp_in_warpgroup() * kRowsPerWarp;
    // The clamp keeps the prefetch that follows the last tile within bounds.
    const auto load = [&](u32 start) {
      const u32 row = min(start, end - kTileRows) + own;
      return Loaded{load_fragments<Columns>(rows, row), epilogue.inputs(row)};
    };
    u32 start = (block * (blockDim.x / kWarpgroupSize) + warpgroup_index()) * kTileRows;
    // Main loop: prefetch the next rows into registers, then run the GEMM and the epilogue on
    // these.
    for (Loaded next = load(start); start < end; start += step) {
      Loaded now = next;
      next = load(start + step);
      epilogue.filter_rows(start + own, now.inputs, [&](Accumulator<Centres>& scores, int tile) {
        fence_registers(now.values);
        wgmma_fence();
        warpgroup_gemm<Half, Columns, false>(scores, now.values,
                                             SmemDescriptor<kCoreMatrixBytes, Centres * 16, false>{
                                                 first_tile + tile * Centres * Columns * 2});
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(scores);
      });
    }
    epilogue.finish();
  }

 private:
  using Epilogue = FilterEpilogue<Centres, CentreTiles, (Columns <= 32)>;
  static constexpr int kBlocks = Columns / kmeans::HalfBlock::kColumns;

  struct Loaded {
    Fragment<Columns> values;
    typename Epilogue::RowInputs inputs;
  };
};

}  // namespace smalt::cuda
