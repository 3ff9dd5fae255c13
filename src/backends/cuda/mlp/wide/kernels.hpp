// The sources of the kernels for wide 16-bit MLPs, and the tiles that a GPU has room for.
#pragma once

#include <span>

#include "backends/cuda/mlp/wide/arguments.cuh"
#include "backends/cuda/runtime/gpu.hpp"

namespace smalt::cuda {

// How a layer's units are divided among blocks.
struct ColumnTiles {
  int count = 0;
  int columns = 0;  // Of each.

  int padded() const { return count * columns; }
};

class WideKernels {
 public:
  WideKernels(const Gpu& gpu, DType precision);

  // Each tile is a multiple of `multiple` columns.
  ColumnTiles tiles(int units, int multiple = kChunk) const;
  int widest_tile() const { return widest_; }
  // For a kernel whose widest tile has so many columns.
  i64 shared_bytes(int columns) const;

  KernelSource chain(std::span<const ChainRun> runs) const;
  KernelSource gradient(int columns) const;
  // `what` is "Weights", "Inputs" or "Deltas".
  KernelSource pack(std::string_view what) const;

 private:
  int stages(int columns) const;
  KernelSource source(std::string name, std::string_view type, std::string_view arguments,
                      std::string_view header) const;

  Gpu gpu_;
  DType precision_;
  int widest_;
};

int widest_run(std::span<const ChainRun> runs);

}  // namespace smalt::cuda
