// The features of a warp's 32 points, each in its own lane's registers.
#pragma once

#include "backends/cuda/ptx/quick_float.cuh"
#include "backends/cuda/ptx/warpgroup.cuh"
#include "kernels/in_kernel/encoder.hpp"

namespace smalt::cuda {

// Real is float, or QuickFloat for features that are then rounded to 16 bits.
template <class Real>
class WarpEncoder : nn::PointEncoder {
 public:
  using PointEncoder::PointEncoder;

  template <int Runs, int Width, class Features>
  static SMALT_INLINE void fixed(const Features& of, const float* x, float* features) {
    SMALT_UNROLL
    for (int run = 0; run < Runs; ++run) {
      Real inputs[Features::kInputs];
      SMALT_UNROLL
      for (int i = 0; i < Features::kInputs; ++i) inputs[i] = x[run * Features::kInputs + i];
      // A slot that is known only at run time would move all the features to local memory. A blob's
      // three are found by comparison, and any others stay in an array of their own.
      float own[Width] = {};
      of(inputs, [&](int slot, Real feature) {
        using nn::primal;
        const float value = primal(feature);
        if (!is_blob(of)) {
          own[slot] = value;
        } else if (value != 0) {
          SMALT_UNROLL
          for (int i = 0; i < Width; ++i) own[i] = i == slot ? value : own[i];
        }
      });
      SMALT_UNROLL
      for (int i = 0; i < Width; ++i) features[run * Width + i] = own[i];
    }
  }

  // As in grid/lanes.cuh, two adjacent lanes take the corners on either side of the first
  // dimension, whose loads then mostly merge. They do so for both their points, and swap the
  // partial sums.
  template <class Grid>
  SMALT_INLINE void grid(const float* x, float* features) const {
    constexpr int kDims = Grid::kFormat.dims;
    constexpr int kFeatures = Grid::kFormat.features;
    constexpr int kLevels = Grid::kFormat.levels;
    constexpr int kMostUnrolledCorners = 512;
    if constexpr (Grid::kFormat.interpolation == nn::Interpolation::nearest ||
                  kLevels << kDims > kMostUnrolledCorners) {
      float own[kLevels * kFeatures];
      PointEncoder::grid<Grid>(x, own);
      __syncwarp();
      SMALT_UNROLL
      for (int i = 0; i < kLevels * kFeatures; ++i) features[i] = own[i];
    } else {
      float points[2 * kDims];
      SMALT_UNROLL
      for (int i = 0; i < 2 * kDims; ++i) points[i] = __shfl_sync(~0U, x[i % kDims], i / kDims, 2);
      const nn::GridPass pass = pass_over<Grid>(points, 2);
      const int used = level_limit();
      nn::fill_features<kLevels * kFeatures>(features, 0);
      SMALT_UNROLL
      for (int index = 0; index < kLevels; ++index) {
        if (index < used) gather<Grid>(pass, Grid::level(index), features + index * kFeatures);
      }
    }
  }

 private:
  static SMALT_INLINE bool is_blob(const nn::HarmonicFeatures& /*of*/) { return false; }
  static SMALT_INLINE bool is_blob(const nn::ScalarFeatures& of) {
    return of.kind == nn::ScalarFeatures::Kind::one_blob;
  }

  template <class Grid>
  static SMALT_INLINE void gather(const nn::GridPass& pass, const nn::GridLevel& level,
                                  float* features) {
    constexpr int kCorners = 1 << Grid::kFormat.dims;  // Half of each of the two cells'.
    constexpr int kFeatures = Grid::kFormat.features;
    const int side = lane() % 2;
    const Cell<Grid> cells[2] = {{pass, level, 0}, {pass, level, 1}};
    const auto corner = [&](int i) { return i / 2 * 2 + side; };
    i64 entries[kCorners];
    SMALT_UNROLL
    for (int i = 0; i < kCorners; ++i) entries[i] = cells[i % 2].entry(corner(i));
    float sums[2][kFeatures] = {};
    SMALT_UNROLL
    for (int i = 0; i < kCorners; ++i) {
      float values[Cell<Grid>::kFeatures];
      cells[i % 2].read(entries[i], values);
      const float weight = cells[i % 2].weight(corner(i));
      SMALT_UNROLL
      for (int f = 0; f < kFeatures; ++f) sums[i % 2][f] = fma(weight, values[f], sums[i % 2][f]);
    }
    SMALT_UNROLL
    for (int f = 0; f < kFeatures; ++f) {
      const float own = side == 0 ? sums[0][f] : sums[1][f];
      features[f] = own + __shfl_xor_sync(~0U, side == 0 ? sums[1][f] : sums[0][f], 1);
    }
  }
};

}  // namespace smalt::cuda
