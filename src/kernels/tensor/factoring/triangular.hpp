// LU and Cholesky factorisations, and solving with their factors, by LAPACK's conventions.
#pragma once

#include "kernels/tensor/factoring/columns.hpp"

namespace smalt::tensor {

enum class Elimination : u8 { lu, lu_without_pivoting, cholesky };

// A group takes a whole matrix. Cholesky reads and writes the lower triangle.
template <class Number>
struct Eliminate {
  static constexpr const char* kHeader = "kernels/tensor/factoring/triangular.hpp";

  Columns<Number> matrices;
  View<i32> pivots;
  View<i32> failures;  // The first step, counted from 1, whose pivot was unusable; or 0.
  Elimination kind;

  void operator()(Group& group) const {
    const i64 steps = min(matrices.rows, matrices.columns);
    const bool cholesky = kind == Elimination::cholesky;
    for (const i64 task : group.tasks(failures.size())) {
      const Columns<Number> a = matrices.matrix(task);
      i64 failure = 0;
      for (i64 k = 0; k < steps && !(cholesky && failure > 0); ++k) {
        const i64 row = kind == Elimination::lu ? raise_largest(group, a, k) : k;
        if (!cholesky && group.rank() == 0) pivots[task * steps + k] = static_cast<i32>(row + 1);
        const Number pivot = a.get(k, k);
        group.barrier();
        if (cholesky ? real_part(pivot) > 0 : !(pivot == Number{0})) {
          eliminate(group, a, k, cholesky ? Number{smalt::sqrt(real_part(pivot))} : pivot);
        } else if (failure == 0) {
          failure = k + 1;
        }
      }
      if (group.rank() == 0) failures[task] = static_cast<i32>(failure);
    }
  }

 private:
  // Swaps row k with the first one from there on whose element in column k is largest.
  static i64 raise_largest(const Group& group, Columns<Number> a, i64 k) {
    struct Candidate {
      RealOf<Number> size;
      i64 row;
    };
    const auto better = [](Candidate one, Candidate other) {
      return other.size > one.size || (other.size == one.size && other.row < one.row) ? other : one;
    };
    Candidate best{-1, k};
    for (const i64 i : group.each(a.rows - k)) {
      best = better(best, {taxicab_size(a.get(k + i, k)), k + i});
    }
    const i64 row = group.reduce(best, better).row;
    for (const i64 j : group.each(a.columns)) {
      const Number upper = a.get(k, j);
      a.set(k, j, a.get(row, j));
      a.set(row, j, upper);
    }
    group.barrier();
    return row;
  }

  void eliminate(const Group& group, Columns<Number> a, i64 k, Number pivot) const {
    const bool cholesky = kind == Elimination::cholesky;
    if (group.rank() == 0) a.set(k, k, pivot);
    divide(group, a.column(k, k + 1), pivot);
    group.barrier();
    const Teams teams(group);
    for (const i64 j : teams.outer(k + 1, a.columns)) {
      const Number factor = cholesky ? conjugate(a.get(j, k)) : a.get(k, j);
      for (const i64 i : teams.inner(cholesky ? j : k + 1, a.rows)) {
        a.set(i, j, a.get(i, j) - factor * a.get(i, k));
      }
    }
    group.barrier();
  }
};

// Solves triangle * x = right in place, by substitution. A member takes a column of `right`.
template <class Number>
struct Substitute {
  static constexpr const char* kHeader = "kernels/tensor/factoring/triangular.hpp";

  struct Strided {
    View<Number> values;
    i64 strides[3];  // Of the batch, a row and a column.

    SMALT_INLINE i64 at(i64 matrix, i64 i, i64 j) const {
      return matrix * strides[0] + i * strides[1] + j * strides[2];
    }
  };

  Strided triangles;
  Strided right;
  i64 batch;
  i64 rows;
  i64 columns;
  bool upper;
  bool unit_diagonal;

  void operator()(Group& group) const {
    for (const i64 item : group.items(batch * columns)) {
      const i64 matrix = item / columns;
      const i64 top = right.at(matrix, 0, item % columns);
      const auto x = [&](i64 i) -> Number { return right.values[top + i * right.strides[1]]; };
      const auto a = [&](i64 i, i64 j) -> Number {
        return triangles.values[triangles.at(matrix, i, j)];
      };
      for (i64 step = 0; step < rows; ++step) {
        const i64 i = upper ? rows - 1 - step : step;
        Number value = x(i);
        for (i64 j = upper ? i + 1 : 0; j < (upper ? rows : i); ++j) value = value - a(i, j) * x(j);
        right.values[top + i * right.strides[1]] = unit_diagonal ? value : value / a(i, i);
      }
    }
  }
};

// Applies LU's row swaps to the columns of matrices, or undoes them. A member takes a column. Any
// element is a few words, so one kernel serves every type.
struct SwapRows {
  static constexpr const char* kHeader = "kernels/tensor/factoring/triangular.hpp";

  View<u32> matrices;
  View<const i32> pivots;  // Counted from 1. One that names no row swaps nothing.
  i64 steps;
  i64 rows;
  i64 columns;
  i64 words;
  bool undoes;

  void operator()(Group& group) const {
    for (const i64 column : group.items(matrices.size() / (rows * words))) {
      for (i64 step = 0; step < steps; ++step) {
        const i64 row = undoes ? steps - 1 - step : step;
        const i64 other = pivots[column / columns * steps + row] - 1;
        for (i64 word = 0; word < words && other >= 0 && other < rows; ++word) {
          const i64 top = column * rows * words + word;
          const u32 held = matrices[top + row * words];
          matrices[top + row * words] = static_cast<u32>(matrices[top + other * words]);
          matrices[top + other * words] = held;
        }
      }
    }
  }
};

}  // namespace smalt::tensor
