// The search on tensor cores for centres that all fit in shared memory. Rows go straight from
// global memory to registers, so warpgroups never wait for each other.
#pragma once

#include "backends/cuda/kernels/kmeans_sieve.hpp"

namespace smalt::cuda {

// The rows' copies lie in tiles of a warp's 16.
template <int Columns, int Centres, int CentreTiles>
struct ResidentSearch : TensorArguments {
  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(progress)) return;
    const View<kmeans::HalfBlock> staged = group.scratch<kmeans::HalfBlock>(centres.size());
    for (const int at : group.each(CentreTiles * Centres * kBlocks)) staged[at] = centres[at];
    fence_async_proxy();
    group.barrier();
    const u32 first_tile = shared_address(staged.data());

    Sieve<Centres, CentreTiles> sieve(*this);
    const u32 end = row_tiles * u32{kRowsPerTile};
    const u32 step = gridDim.x * blockDim.x / 32 * kRowsPerWarp;
    const u32 own = warp_in_warpgroup() * kRowsPerWarp;
    const auto load = [&](u32 start) {
      const u32 row = min(start, end - kTileRows) + own;
      return Loaded{values(row), sieve.facts(row)};
    };
    u32 start = (blockIdx.x * (blockDim.x / kWarpgroupSize) + warpgroup_index()) * kTileRows;
    for (Loaded next = load(start); start < end; start += step) {
      Loaded now = next;
      next = load(start + step);
      sieve.sift(start + own, now.facts, [&](Accumulator<Centres>& scores, int tile) {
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
    sieve.finish();
  }

 private:
  static constexpr int kBlocks = Columns / kmeans::HalfBlock::kColumns;

  struct Loaded {
    Fragment<Columns> values;
    typename Sieve<Centres, CentreTiles>::RowFacts facts;
  };

  // Each 8 x 8 core is a word for each lane, and the cores lie in the order of the registers.
  SMALT_INLINE Fragment<Columns> values(u32 first_row) const {
    const u32* words = reinterpret_cast<const u32*>(rows.data() + i64{first_row} * kBlocks);
    Fragment<Columns> packed;
    SMALT_UNROLL
    for (int core = 0; core < Columns / 4; ++core) packed.pair[core] = words[32 * core + lane()];
    return packed;
  }
};

}  // namespace smalt::cuda
