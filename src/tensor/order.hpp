// Scans, sorting, selection and search.
#pragma once

#include "tensor/tensor.hpp"

namespace smalt::tensor {

SMALT_API void scan(const Queue& queue, Fold fold, const Tensor& result, const Tensor& x, int dim,
                    bool logarithms = false);
// A scan for the maximum or the minimum, with the last place at which each was reached.
SMALT_API void running_extreme(const Queue& queue, Fold fold, const Tensor& values,
                               const Tensor& places, const Tensor& x, int dim);

// The origins of the first elements of a stable sort along `dim`, as many as the result holds.
SMALT_API void sort(const Queue& queue, const Tensor& origins, const Tensor& x, int dim,
                    bool descending);
// The origin of each line's element of a given rank, from 0. Both tensors have size 1 along `dim`.
SMALT_API void select(const Queue& queue, const Tensor& origins, const Tensor& x, int dim,
                      const Input& ranks);

// How many edges come before each value. The edges are sorted along their last dimension, and are
// one line for all, or one for each of the values' lines.
SMALT_API void search(const Queue& queue, const Tensor& counts, const Tensor& edges,
                      const Tensor& values, bool passes_equal);

}  // namespace smalt::tensor
