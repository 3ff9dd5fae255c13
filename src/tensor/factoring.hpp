// Factorisations of batches of real or complex matrices, with the conventions of LAPACK.
#pragma once

#include "tensor/complex.hpp"

namespace smalt::tensor {

// Dense and column-major.
struct MatrixBatch {
  void* data = nullptr;
  DType dtype = DType::float32;  // Of a real number, or of each part of a complex one.
  bool is_complex = false;
  i64 count = 0;
  i64 rows = 0;
  i64 columns = 0;

  i64 element_bytes() const { return size_of(dtype) * (is_complex ? 2 : 1); }
  i64 steps() const { return std::min(rows, columns); }
};

// The matrices are overwritten. Arrays are dense, with steps() values for each matrix, or one.
struct Factoring {
  enum class Kind : u8 {
    lu,  // getrf
    lu_without_pivoting,
    cholesky,  // potrf, of the lower triangle
    qr,        // geqrf
    eigen,     // syevd
    singular,  // gesvd, of no more columns than rows
  };

  Kind kind;
  MatrixBatch matrices;
  i32* failures = nullptr;  // For all but qr.
  i32* pivots = nullptr;    // For lu.
  void* values = nullptr;   // The reflections' taus, the eigenvalues or the singular values.
  bool upper = false;       // The triangle that eigen reads.
  bool wants_vectors = true;
  MatrixBatch left;  // For singular: U and V.
  MatrixBatch right;
};
SMALT_API void factor(const Queue& queue, const Factoring& task);

// The portable kernels give each matrix to one group, which leaves a device idle if there are a
// few large ones. This says whether that is so, and the device has no library for them. A spectral
// factorisation finds eigenvalues or singular values.
SMALT_API bool factors_slowly(const Queue& queue, const MatrixBatch& matrices, bool is_spectral);

// matrices = Q * matrices, or Q's adjoint, where Q is what qr left in `vectors` and `taus`.
SMALT_API void apply_reflections(const Queue& queue, const MatrixBatch& matrices,
                                 const MatrixBatch& vectors, void* taus, i64 steps, bool adjoint);

// Swaps rows as lu did, or back.
SMALT_API void swap_rows(const Queue& queue, const MatrixBatch& matrices, const i32* pivots,
                         i64 steps, bool undoes);

// Solves triangles * x = right in place. Both are [batch, rows, columns], real or complex, with any
// strides that are not negative.
SMALT_API void substitute(const Queue& queue, const Tensor& triangles, const Tensor& right,
                          bool upper, bool unit_diagonal);

}  // namespace smalt::tensor
