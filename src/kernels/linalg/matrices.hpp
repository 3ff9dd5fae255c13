// Strided matrices of one shape, under two further indices.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::linalg {

// A tensor of [outer, inner, row, column]. Strides count elements. An absent one has a null
// pointer.
struct Matrices {
  Matrix first;
  i64 outer_stride = 0;
  i64 inner_stride = 0;

  SMALT_INLINE Matrix of(i64 outer, i64 inner) const {
    Matrix one = first;
    one.data = static_cast<u8*>(first.data) +
               (outer * outer_stride + inner * inner_stride) * size_of(first.dtype);
    return one;
  }
};

}  // namespace smalt::linalg
