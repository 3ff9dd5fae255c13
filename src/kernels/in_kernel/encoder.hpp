// One point's features, for a network that a user's kernel calls. A plan's `encode` is a list of
// calls to an encoder; see nn/in_kernel/plan.hpp.
#pragma once

#include "kernels/nn/encodings.hpp"
#include "kernels/nn/grid_cell.hpp"

namespace smalt::nn {

// All of a grid but its levels, which a plan's grids give through `level(index)`.
struct GridFormat {
  int dims;
  int features;
  int levels;
  Interpolation interpolation;
  GridOrigin origin;
  i64 first_parameter;
  i64 parameters;
};

template <int Count>
SMALT_INLINE void fill_features(float* features, float value) {
  SMALT_UNROLL
  for (int i = 0; i < Count; ++i) features[i] = value;
}

template <int Count, bool Multiply>
SMALT_INLINE void combine_features(float* total, const float* term) {
  SMALT_UNROLL
  for (int i = 0; i < Count; ++i) total[i] = Multiply ? total[i] * term[i] : total[i] + term[i];
}

class PointEncoder {
 public:
  SMALT_INLINE explicit PointEncoder(const detail::NetworkData& data)
      : parameters_(data.parameters), level_limit_(data.level_limit) {}

  // Of `Runs` runs of inputs, each of which has `Width` features.
  template <int Runs, int Width, class Features>
  static SMALT_INLINE void fixed(const Features& of, const float* x, float* features) {
    for (int run = 0; run < Runs; ++run) {
      of(x + run * Features::kInputs,
         [&](int slot, float value) { features[run * Width + slot] = value; });
    }
  }

  template <class Grid>
  SMALT_INLINE void grid(const float* x, float* features) const {
    constexpr int kFeatures = Grid::kFormat.features;
    constexpr int kLevels = Grid::kFormat.levels;
    const GridPass pass = pass_over<Grid>(x, 1);
    const int used = min(kLevels, level_limit());
    fill_features<kLevels * kFeatures>(features, 0);
    for (int index = 0; index < used; ++index) {
      const Cell<Grid> cell(pass, Grid::level(index), 0);
      cell.for_each_corner([&](int corner) {
        float values[Cell<Grid>::kFeatures];
        cell.read(cell.entry(corner), values);
        const float weight = cell.weight(corner);
        for (int f = 0; f < kFeatures; ++f) features[index * kFeatures + f] += weight * values[f];
      });
    }
  }

 protected:
  // A cell that knows its number of features loads each entry whole, so the table must be aligned.
  template <class Grid>
  using Cell = GridCell<0, Grid::kFormat.dims,
                        Grid::kFormat.first_parameter % min(Grid::kFormat.features, 4) == 0
                            ? Grid::kFormat.features
                            : 0>;

  SMALT_INLINE int level_limit() const { return level_limit_[0]; }

  // As much of a pass as a cell reads, whose rows are `points`.
  template <class Grid>
  SMALT_INLINE GridPass pass_over(const float* points, int count) const {
    constexpr GridFormat kFormat = Grid::kFormat;
    GridPass pass{};
    pass.dims = kFormat.dims;
    pass.features = kFormat.features;
    pass.interpolation = kFormat.interpolation;
    pass.origin = kFormat.origin;
    pass.input.plane[0] = Matrix::row_major(points, count, kFormat.dims);
    pass.table.plane[0] = parameters_.slice(kFormat.first_parameter, kFormat.parameters);
    return pass;
  }

 private:
  View<const float> parameters_;
  View<const i32> level_limit_;
};

}  // namespace smalt::nn
