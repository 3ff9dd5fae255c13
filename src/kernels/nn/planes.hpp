// Arrays of jets, stored as one plain array for each component.
#pragma once

#include "kernels/nn/dual.hpp"

namespace smalt::nn {

// A backward pass over jets of order 2 gives third derivatives, which a loss on a Laplacian needs.
inline constexpr int kMaxOrder = 2;
inline constexpr int kMaxPlanes = 1 << kMaxOrder;

// Matrices of one shape. An absent plane reads as zero, and what is stored to it is dropped.
struct Planes {
  Matrix plane[kMaxPlanes];

  bool has(int subset) const { return plane[subset].data != nullptr; }

  // At order 0 the one plane must be present.
  template <int Order>
  SMALT_INLINE Jet<Order> load(i64 row, i64 column) const {
    return make_jet<Order>(
        [&](int s) { return Order == 0 || has(s) ? plane[s].load(row, column) : 0.F; });
  }

  template <class Real>
  SMALT_INLINE void store(i64 row, i64 column, Real value) const {
    constexpr int kPlanes = kComponents<Real>;
    SMALT_UNROLL
    for (int s = 0; s < kPlanes; ++s) {
      if (kPlanes == 1 || has(s)) plane[s].store(row, column, component(value, s));
    }
  }

  Planes row_range(i64 first, i64 count) const {
    return map([=](const Matrix& matrix) { return matrix.row_range(first, count); });
  }
  Planes column_range(i64 first, i64 count) const {
    return map([=](const Matrix& matrix) { return matrix.column_range(first, count); });
  }

 private:
  template <class Function>
  Planes map(const Function& function) const {
    Planes result;
    for (int s = 0; s < kMaxPlanes; ++s) {
      if (has(s)) result.plane[s] = function(plane[s]);
    }
    return result;
  }
};

// The parameters, and the directions in which they vary. An empty plane reads as zero.
struct ParameterPlanes {
  View<const float> plane[kMaxPlanes];

  ParameterPlanes slice(i64 first, i64 count) const {
    ParameterPlanes result;
    for (int s = 0; s < kMaxPlanes; ++s) {
      if (!plane[s].empty()) result.plane[s] = plane[s].slice(first, count);
    }
    return result;
  }
};

// Divides `slices` passes over the rows among a launch's groups, one slice after another, so that
// what a slice reads stays in cache.
struct RowSlices {
  int slices = 1;
  int rows = 0;
  int block_rows = 1;

  constexpr int blocks() const { return ceil_div(rows, block_rows); }
  constexpr i64 tasks() const { return i64{slices} * blocks(); }

  // Calls prepare(slice) once a task, then what it returns with each of this member's rows.
  template <class Prepare>
  SMALT_INLINE void for_each(const Group& group, const Prepare& prepare) const {
    for (const i64 task : group.tasks(tasks())) {
      const int slice = static_cast<int>(task) / blocks();
      const int first = (static_cast<int>(task) - slice * blocks()) * block_rows;
      const auto visit = prepare(slice);
      for (const int row : group.each(min(block_rows, rows - first))) visit(first + row);
    }
  }
};

}  // namespace smalt::nn
