// The arguments and the sizes that the host shares with the tuned kernels of a batch.
#pragma once

#include "backends/cuda/kmeans/arguments.cuh"
#include "kernels/kmeans/batch/fits.hpp"

namespace smalt::cuda {

inline constexpr int kRowsPerSeedingLane = 4;

// The kernels of a single fit's tensor-core search. The first runs once, and the rest in each pass.
enum class TensorStep : u8 { round_rows, round_centres, search, resolve };

template <class T>
struct TensorFits {
  kmeans::Fits<T> fits;
  kmeans::FilterBound<float> bound;
  kmeans::Slot<kmeans::HalfBlock> rows;
  kmeans::Slot<kmeans::HalfBlock> centres;
  kmeans::Slot<kmeans::RowRounding> roundings;
  kmeans::Slot<u32> entries;
  kmeans::Slot<u32> lengths;
  kmeans::Slot<u32> extremes;
  kmeans::Arena arena;
  u32 padded_clusters;
  u32 lists;  // Of this pass: one for each warp of a fit's search.
  u32 capacity;
  kmeans::Steps steps;
};

}  // namespace smalt::cuda
