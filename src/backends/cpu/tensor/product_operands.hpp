// A tensor::Product as the CPU's kernels for one type of number take it.
#pragma once

#include "tensor/choice.hpp"

namespace smalt::cpu {

template <class T>
struct StridedBatch {
  T* data = nullptr;
  i64 strides[3] = {};

  StridedBatch() = default;
  explicit StridedBatch(const tensor::Tensor& batch)
      : data(static_cast<T*>(batch.data)),
        strides{batch.strides[0], batch.strides[1], batch.strides[2]} {}

  // From this element on.
  StridedBatch from(i64 matrix, i64 row, i64 column) const {
    StridedBatch part = *this;
    if (data != nullptr) part.data += matrix * strides[0] + row * strides[1] + column * strides[2];
    return part;
  }
  T& at(i64 row, i64 column) const { return data[row * strides[1] + column * strides[2]]; }
};

template <class T>
struct ProductOperands {
  using Factor = StridedBatch<T>;

  Factor result;
  Factor left;  // Transposed, so that both factors have a row for each term.
  Factor right;
  Factor addend;  // May have no data.
  i64 batch;
  i64 rows;
  i64 columns;
  i64 depth;
  T alpha;
  T beta;

  ProductOperands() = default;
  explicit ProductOperands(const tensor::Product& product)
      : result(product.result),
        left(product.left.transposed(1, 2)),
        right(product.right),
        addend(product.addend && product.beta != 0 ? Factor(*product.addend) : Factor()),
        batch(product.result.sizes[0]),
        rows(product.result.sizes[1]),
        columns(product.result.sizes[2]),
        depth(product.left.sizes[2]),
        alpha(static_cast<T>(product.alpha)),
        beta(static_cast<T>(product.beta)) {}

  // To those of the result's transpose.
  void transpose() {
    std::swap(left, right);
    std::swap(rows, columns);
    for (Factor* each : {&result, &addend}) std::swap(each->strides[1], each->strides[2]);
  }

  SMALT_INLINE void put(T sum, const Factor& to, const Factor& earlier, T share, i64 row,
                        i64 column) const {
    const T term = alpha * sum;
    to.at(row, column) = earlier.data == nullptr ? term : term + share * earlier.at(row, column);
  }
};

}  // namespace smalt::cpu
