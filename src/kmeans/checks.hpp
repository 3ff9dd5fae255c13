// Checks of a call's arguments, which name the value at fault.
#pragma once

#include <limits>

#include "kmeans/resident/dataset.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {

inline constexpr i64 kMostRows = std::numeric_limits<i32>::max();
inline constexpr i64 kMostColumns = 1 << 30;
inline constexpr i64 kMostClusters = 1 << 30;

inline void require_within(const char* name, i64 value, i64 lowest, i64 highest) {
  if (value >= lowest && value <= highest) return;
  throw std::invalid_argument(
      concat(name, " is ", value, "; it must be from ", lowest, " to ", highest));
}

inline void require_shape(const Matrix& matrix, const char* what, i64 rows, i64 columns) {
  if (matrix.rows == rows && matrix.columns == columns) return;
  throw std::invalid_argument(concat(what, " is ", matrix.rows, " x ", matrix.columns,
                                     "; it must be ", rows, " x ", columns));
}

inline void require_real(const Matrix& matrix, const char* what, DType widest) {
  if (matrix.dtype <= widest) return;
  throw TypeError(concat(what, " has dtype ", matrix.dtype, "; convert it to ", widest));
}

inline void require_output(const ArrayRef& array, const char* what, i64 rows, i64 columns,
                           DType dtype) {
  require_shape(array.matrix, what, rows, columns);
  if (array.matrix.dtype == dtype) return;
  throw TypeError(concat(what, " has dtype ", array.matrix.dtype, "; it must be ", dtype));
}

inline void require_enough_rows(i64 rows, i64 clusters) {
  if (rows >= clusters) return;
  throw std::invalid_argument(
      concat("n_samples=", rows, " should be >= n_clusters=", clusters, "."));
}

inline void require_size(i64 rows, i64 columns) {
  require_within("the number of rows", rows, 1, kMostRows);
  require_within("the number of columns", columns, 1, kMostColumns);
}

inline void require_usable(const ArrayRef& array, const char* what, Device device) {
  check_device(array, device, what);
  const Matrix& matrix = array.matrix;
  if (matrix.data != nullptr && matrix.row_stride >= 0 && matrix.column_stride >= 0) return;
  throw std::invalid_argument(
      concat(what, " has a null pointer or a negative stride; pass a plain copy"));
}

inline void require_labels(const ArrayRef& labels, i64 rows, Device device) {
  require_output(labels, "labels", rows, 1, DType::int32);
  require_usable(labels, "labels", device);
  if (rows > 1 && labels.matrix.row_stride != 1) {
    throw std::invalid_argument("the labels must go to consecutive addresses");
  }
}

// Returns the type of the work.
inline DType require_input(Device device, const Input& input, bool float64) {
  const Matrix& rows = input.rows.matrix;
  if (rows.dtype != DType::uint8) require_real(rows, "X", DType::float64);
  require_size(rows.rows, rows.columns);
  require_usable(input.rows, "X", device);
  if (input.weights) {
    require_shape(input.weights->matrix, "sample_weight", rows.rows, 1);
    require_real(input.weights->matrix, "sample_weight", DType::float64);
    require_usable(*input.weights, "sample_weight", device);
    float64 = float64 || input.weights->matrix.dtype == DType::float64;
  }
  const DType work = float64 || rows.dtype == DType::float64 ? DType::float64 : DType::float32;
  if (work == DType::float64 && !device.info().has_float64) {
    throw TypeError(concat(device.name(), " has no float64; use float32, or another device"));
  }
  return work;
}

// The greatest magnitude, or NaN unless all are finite.
template <class T>
T largest_or_nan(std::span<const T> values) {
  constexpr std::size_t kLanes = 16;  // A fixed count lets the compiler use vectors.
  T largests[kLanes] = {};
  T spoilt[kLanes] = {};  // Zero, unless it has met a value that is not finite.
  const auto include = [&](std::size_t lane, T value) {
    largests[lane] = max(largests[lane], abs(value));
    spoilt[lane] += value * 0;
  };
  std::size_t done = 0;
  for (; done + kLanes <= values.size(); done += kLanes) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) include(lane, values[done + lane]);
  }
  for (; done < values.size(); ++done) include(0, values[done]);
  return std::ranges::count(spoilt, T{0}) == kLanes ? std::ranges::max(largests)
                                                    : std::numeric_limits<T>::quiet_NaN();
}

// Throws unless all are finite.
template <class T>
T largest_of(const std::vector<T>& centres) {
  if (const T largest = largest_or_nan<T>(centres); is_finite(largest)) return largest;
  const T value = *std::ranges::find_if(centres, [](T each) { return !is_finite(each); });
  throw std::invalid_argument(
      concat("the centres contain ", value, "; they must be finite in ", dtype_of<T>));
}

}  // namespace smalt::kmeans
