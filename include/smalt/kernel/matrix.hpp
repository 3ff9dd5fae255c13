// A strided matrix whose element type is known at run time.
#pragma once

#include "smalt/kernel/dtype.hpp"
#include "smalt/kernel/view.hpp"

namespace smalt {

// Lets one compiled kernel read and write callers' arrays in place, whatever their layout.
// Strides count elements and are not negative.
struct Matrix {
  void* data = nullptr;
  i64 rows = 0;
  i64 columns = 0;
  i64 row_stride = 0;
  i64 column_stride = 1;
  DType dtype = DType::float32;

  template <class T>
  static Matrix row_major(T* values, i64 rows, i64 columns) {
    return {const_cast<Plain<T>*>(values), rows, columns, columns, 1, dtype_of<T>};
  }

  // How many elements lie between the first and the last, both included.
  constexpr i64 extent() const {
    return rows == 0 || columns == 0 ? 0 : offset(rows - 1, columns - 1) + 1;
  }
  constexpr i64 offset(i64 row, i64 column) const {
    return row * row_stride + column * column_stride;
  }

  Matrix row_range(i64 first, i64 count) const {
    return {address(first, 0), count, columns, row_stride, column_stride, dtype};
  }
  Matrix column_range(i64 first, i64 count) const {
    return {address(0, first), rows, count, row_stride, column_stride, dtype};
  }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride, dtype}; }

  // The elements as T, which must be the matrix's type, to be indexed by offset().
  template <class T>
  View<T> values() const {
    return {static_cast<T*>(data), extent()};
  }

  // For float16, bfloat16 and float32 matrices.
  SMALT_INLINE float load(i64 row, i64 column, Site site = Site::here()) const {
    const Subscript at(offset(row, column), site);
    if (dtype == DType::float32) return values<const float>()[at];
    return dtype == DType::float16 ? static_cast<float>(values<const Half>()[at])
                                   : static_cast<float>(values<const BFloat16>()[at]);
  }
  SMALT_INLINE void store(i64 row, i64 column, float value, Site site = Site::here()) const {
    const Subscript at(offset(row, column), site);
    if (dtype == DType::float32) {
      values<float>()[at] = value;
    } else if (dtype == DType::float16) {
      values<Half>()[at] = Half(value);
    } else {
      values<BFloat16>()[at] = BFloat16(value);
    }
  }

 private:
  void* address(i64 row, i64 column) const {
    return static_cast<u8*>(data) + offset(row, column) * size_of(dtype);
  }
};

}  // namespace smalt
