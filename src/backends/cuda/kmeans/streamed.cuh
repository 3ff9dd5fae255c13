// The tensor-core search for centres of any number and length. Both operands of the GEMM stream
// through a pipeline in shared memory.
#pragma once

#include "backends/cuda/kmeans/epilogue.cuh"
#include "backends/cuda/kmeans/mainloop.cuh"

namespace smalt::cuda {

// A persistent kernel. Mainloop explains the parameters.
template <int Columns, int Centres, int CentreTiles, int Chunk, int Stages, int Block = 0>
struct StreamedSearch : TensorArguments {
  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(progress)) return;
    Mainloop<Columns, Centres, CentreTiles, Chunk, Stages, Block> mainloop(
        group, {rows, centres, row_tiles});
    FilterEpilogue<Centres, CentreTiles> epilogue(group, *this);
    const auto block = static_cast<int>(group.index());
    const auto blocks = static_cast<int>(group.count());

    // The epilogue's inputs for the next tile are loaded while this one is multiplied.
    auto next = epilogue.inputs(first_row(block));
    for (int tile = block; tile < row_tiles; tile += blocks) {
      const auto own = next;
      next = epilogue.inputs(first_row(min(tile + blocks, row_tiles - 1)));
      epilogue.filter_rows(first_row(tile), own, [&](Accumulator<Centres>& scores, int /*tile*/) {
        mainloop.multiply_tiles(scores);
      });
    }
    epilogue.finish();
  }

 private:
  static SMALT_INLINE u32 first_row(int tile) {
    return tile * u32{kRowsPerTile} + threadIdx.x / 32 * kRowsPerWarp;
  }
};

}  // namespace smalt::cuda
