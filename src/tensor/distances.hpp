// The p-norm distances between rows.
#pragma once

#include <optional>

#include "tensor/tensor.hpp"

namespace smalt::tensor {

// The rows have the same leading dimensions. The distances are [..., rows, rows], or without
// `other` a vector of those between different rows of `one`.
struct DistanceTask {
  Tensor one;
  std::optional<Tensor> other;
  double p;
  Tensor distances;  // The result, unless the next two are given.
  std::optional<Tensor> of_distances;
  std::optional<Tensor> of_one;
};
SMALT_API void measure_distances(const Queue& queue, const DistanceTask& task);

}  // namespace smalt::tensor
