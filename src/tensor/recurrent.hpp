// Recurrent layers: a product and a fused cell for each step, on every back end.
#pragma once

#include "kernels/tensor/cells.hpp"
#include "tensor/operators.hpp"

namespace smalt::tensor {

// A vector stands for every row.
SMALT_API Matrix as_rows(const Tensor& tensor, i64 rows, i64 columns);

// `dtype` is that of the products.
SMALT_API void step_cell(const Queue& queue, DType dtype, const CellOperands& operands);
SMALT_API void differentiate_cell(const Queue& queue, DType dtype,
                                  const CellGradientOperands& operands);

// One layer in one direction. Its sequences are packed: a tensor of them has a block of rows for
// each step, with a row for each sequence that is long enough, the longest first.
struct Recurrence {
  Cell cell;
  std::span<const i64> batch_sizes;
  bool reverse;
  bool allows_tf32;
  Tensor weight;  // [gates * units, units].
  // [sequences, units]. They hold the first states or the last states' gradients, and are left
  // holding the last states or the first states' gradients. Only an LSTM has a memory.
  Tensor hidden;
  Tensor memory;
  // Packed. The forward pass writes them, unless they are empty, and the backward pass reads them.
  Tensor gates;
  Tensor kept_hidden;
  Tensor kept_memory;
};

SMALT_API void recur(const Queue& queue, const Recurrence& layer, const Tensor& output,
                     const Tensor& from_input, const std::optional<Tensor>& bias);
// Finds the gradients of the two products, which are one tensor unless the cell is a GRU.
SMALT_API void recur_backward(const Queue& queue, const Recurrence& layer,
                              const Tensor& of_from_input, const Tensor& of_from_hidden,
                              const Tensor& of_output);

}  // namespace smalt::tensor
