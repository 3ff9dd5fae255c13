// Initial centres that come from the caller.
#pragma once

#include "kmeans/checks.hpp"

namespace smalt::kmeans {

// The values of a host matrix, row by row.
template <class T>
std::vector<T> to_vector(const Matrix& host) {
  if (is_usual<T>(host) && host.row_stride == host.columns) {
    const T* values = static_cast<const T*>(host.data);
    return {values, values + host.extent()};
  }
  std::vector<T> values(host.rows * host.columns);
  for (i64 row = 0; row < host.rows; ++row) {
    for (i64 column = 0; column < host.columns; ++column) {
      values[row * host.columns + column] = static_cast<T>(element<double>(host, row, column));
    }
  }
  return values;
}

template <class T>
std::vector<T> checked_centres(const Matrix& host, const Problem& problem,
                               Metric metric = Metric::euclidean) {
  require_real(host, "the initial centres' matrix", DType::float64);
  require_shape(host, "the initial centres' matrix", problem.clusters, problem.columns);
  std::vector<T> centres = to_vector<T>(host);
  largest_of(centres);
  if (metric == Metric::cosine) require_directions<T>(centres, problem.columns);
  return centres;
}

template <class T>
std::vector<T> checked_centres(const std::vector<double>& values, const Problem& problem,
                               Metric metric = Metric::euclidean) {
  if (std::ssize(values) != i64{problem.clusters} * problem.columns) {
    throw std::invalid_argument(concat("the initial centres have ", values.size(), " values, not ",
                                       problem.clusters, " x ", problem.columns));
  }
  return checked_centres<T>(Matrix::row_major(values.data(), problem.clusters, problem.columns),
                            problem, metric);
}

}  // namespace smalt::kmeans
