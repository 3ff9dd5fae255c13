// Factoring and solving batches of dense row-major matrices, in place. A group takes a whole
// matrix, which suits many small ones.
#pragma once

#include "kernels/tensor/walk.hpp"

namespace smalt::tensor {

enum class Factoring : u8 { lu, lu_without_pivoting, cholesky };

// The results follow LAPACK's conventions. Cholesky reads and writes the lower triangle.
template <class T>
struct Factor {
  static constexpr const char* kHeader = "kernels/tensor/linalg.hpp";

  View<T> matrices;
  View<i32> pivots;
  View<i32> failures;  // The first step, counted from 1, whose pivot was unusable; or 0.
  i64 rows;
  i64 columns;
  Factoring factoring;

  void operator()(Group& group) const {
    const i64 steps = min(rows, columns);
    const bool cholesky = factoring == Factoring::cholesky;
    for (const i64 task : group.tasks(failures.size())) {
      const View<T> a = matrices.slice(task * rows * columns, rows * columns);
      i64 failure = 0;
      for (i64 k = 0; k < steps && !(cholesky && failure > 0); ++k) {
        const i64 row = factoring == Factoring::lu ? raise_largest(group, a, k) : k;
        if (!cholesky && group.rank() == 0) pivots[task * steps + k] = static_cast<i32>(row + 1);
        const T pivot = a[k * columns + k];
        group.barrier();
        if (cholesky ? pivot > 0 : pivot != 0) {
          eliminate(group, a, k, cholesky ? sqrt(pivot) : pivot);
        } else if (failure == 0) {
          failure = k + 1;
        }
      }
      if (group.rank() == 0) failures[task] = static_cast<i32>(failure);
    }
  }

 private:
  // Swaps row k with the first one from there on whose element in column k is largest.
  i64 raise_largest(const Group& group, View<T> a, i64 k) const {
    struct Candidate {
      T size;
      i64 row;
    };
    const auto better = [](Candidate one, Candidate other) {
      return other.size > one.size || (other.size == one.size && other.row < one.row) ? other : one;
    };
    Candidate best{-1, k};
    for (const i64 i : group.each(rows - k)) {
      best = better(best, {abs(static_cast<T>(a[(k + i) * columns + k])), k + i});
    }
    const i64 row = group.reduce(best, better).row;
    for (const i64 j : group.each(columns)) {
      const T upper = a[k * columns + j];
      a[k * columns + j] = a[row * columns + j];
      a[row * columns + j] = upper;
    }
    group.barrier();
    return row;
  }

  void eliminate(const Group& group, View<T> a, i64 k, T pivot) const {
    const bool cholesky = factoring == Factoring::cholesky;
    for (const i64 i : group.each(rows - k)) {
      const T value = a[(k + i) * columns + k];
      a[(k + i) * columns + k] = i == 0 ? pivot : value / pivot;
    }
    group.barrier();
    for (i64 i = k + 1; i < rows; ++i) {
      const T factor = a[i * columns + k];
      for (const i64 later : group.each(cholesky ? i - k : columns - k - 1)) {
        const i64 j = k + 1 + later;
        a[i * columns + j] -= factor * a[cholesky ? j * columns + k : k * columns + j];
      }
    }
    group.barrier();
  }
};

// Solves triangle * x = right by substitution. A member takes a column of `right`.
template <class T>
struct Substitute {
  static constexpr const char* kHeader = "kernels/tensor/linalg.hpp";

  View<const T> triangles;
  View<T> right;
  i64 rows;
  i64 columns;
  bool upper;
  bool unit_diagonal;

  void operator()(Group& group) const {
    for (const i64 item : group.items(right.size() / rows)) {
      const i64 triangle = item / columns * rows * rows;
      const i64 column = item / columns * rows * columns + item % columns;
      for (i64 step = 0; step < rows; ++step) {
        const i64 i = upper ? rows - 1 - step : step;
        T value = right[column + i * columns];
        for (i64 j = upper ? i + 1 : 0; j < (upper ? rows : i); ++j) {
          value -= triangles[triangle + i * rows + j] * right[column + j * columns];
        }
        right[column + i * columns] =
            unit_diagonal ? value : value / triangles[triangle + i * rows + i];
      }
    }
  }
};

}  // namespace smalt::tensor
