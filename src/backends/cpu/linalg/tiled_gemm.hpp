// The cache-blocked GEMM of large strided matrices.
#pragma once

#include "smalt/kernel.hpp"
#include "smalt/queue.hpp"

namespace smalt::cpu {

struct Matrices {
  Matrix first;
  i64 stride = 0;

  Matrix part(i64 index, i64 top, i64 rows, i64 left, i64 columns) const {
    Matrix one = first;
    one.data = static_cast<u8*>(first.data) + index * stride * size_of(first.dtype);
    return one.row_range(top, rows).column_range(left, columns);
  }
};

// result = alpha * left * right + beta * addend, whose bits depend on no thread count.
struct TiledProduct {
  Matrices result;
  Matrices left;
  Matrices right;
  Matrices addend;  // Optional.
  i64 batch = 1;
  float alpha = 1;
  float beta = 1;
  // Operands of float32 may be rounded to this type's digits.
  DType precision = DType::float32;
  // Then no row's bits depend on how many there are, though a few take a little longer.
  bool rows_are_a_batch = false;
  // What follows the sum: a ReLU, or zeros wherever these optional matrices have them.
  bool relu = false;
  Matrices gates;
  DType rounding = DType::float32;  // Whose digits the result then keeps.

  void launch(const Queue& queue) const;
};

}  // namespace smalt::cpu
