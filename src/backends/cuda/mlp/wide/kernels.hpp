// The sources of the kernels for wide MLPs, and the tiles that a GPU has room for.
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

// A pipeline's ring of stages in shared memory.
struct StageRing {
  int stages = 0;
  i64 shared_bytes = 0;
};

class WideKernels {
 public:
  WideKernels(const Gpu& gpu, DType precision);

  // Each tile is a multiple of `multiple` columns.
  ColumnTiles tiles(int units, int multiple = kWideColumns) const;
  int widest_tile() const { return widest_; }

  // For a kernel whose widest tile has so many columns.
  StageRing chain_ring(int columns) const;
  StageRing gradient_ring(int columns) const;

  KernelSource chain(std::span<const ChainRun> runs) const;
  KernelSource gradient(int columns) const;
  // `what` is "Weights", "Inputs", "Seeds" or "Scales".
  KernelSource pack(std::string_view what) const;

 private:
  StageRing ring(int stage_bytes) const;
  KernelSource source(std::string name, std::string_view type, std::string_view arguments,
                      std::string_view header) const;

  Gpu gpu_;
  DType precision_;
  int widest_;
  int depth_;  // Of the summed dimension, in a chain's stage.
};

int widest_run(std::span<const ChainRun> runs);

}  // namespace smalt::cuda
