// The portable Codebook kernels, with several lanes to a distance.
#pragma once

#include "backends/cuda/kmeans/warp.cuh"
#include "kernels/kmeans/codebook/select.hpp"

namespace smalt::cuda {

// Wraps a kernel, and overwrites the rows' type in its arguments with a constant, and their column
// stride too if it is 1. The compiler can then keep a distance's loads in flight together. The width
// stays a variable, so a new one seldom needs compiling.
template <class Kernel, DType Type, bool Contiguous>
struct ForRowsOf {
  Kernel kernel;

  SMALT_INLINE void operator()(Group& group) const {
    Kernel known = kernel;
    known.data.rows.dtype = Type;
    if (Contiguous) known.data.rows.column_stride = 1;
    known(group);
  }
};

}  // namespace smalt::cuda
