#include "tensor/recurrent.hpp"

#include <numeric>

#include "smalt/interrupt.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

template <template <class> class Kernel, class Operands>
void launch_cell(const Queue& queue, DType dtype, const Operands& operands) {
  if (!is_floating(dtype)) throw TypeError(concat("a recurrent cell cannot work in ", dtype));
  require_type(queue, dtype);
  const i64 runs = ceil_div(operands.width, is_serial(queue) ? kSerialRun : 1);
  if (runs == 0) return;
  const i64 cost = 16 * operands.width / runs;
  dtype == DType::float64
      ? launch_items(queue, Kernel<double>{operands}, operands.rows * runs, cost)
      : launch_items(queue, Kernel<float>{operands}, operands.rows * runs, cost);
}

// The steps of a layer.
class Steps {
 public:
  explicit Steps(const Recurrence& layer)
      : layer_(layer),
        units_(layer.hidden.sizes[1]),
        rows_(std::reduce(layer.batch_sizes.begin(), layer.batch_sizes.end())) {
    const i64 sequences = layer.hidden.sizes[0];
    if (layer.batch_sizes.empty() || layer.batch_sizes.front() != sequences ||
        layer.batch_sizes.back() < 0 ||
        !std::ranges::is_sorted(layer.batch_sizes, std::greater{})) {
      throw std::invalid_argument(concat("batch sizes must start at the number of hidden states, ",
                                         sequences, ", and never grow"));
    }
    require_shape(layer.weight.sizes, {gates_of(layer.cell) * units_, units_}, "the hidden weight");
  }

  // These two are absent if the tensor is empty.
  Matrix packed(const Tensor& tensor, int gates = 1) const {
    return tensor.count() == 0 ? Matrix{} : as_rows(tensor, rows_, gates * units_);
  }
  Matrix state(const Tensor& tensor) const {
    return tensor.count() == 0 ? Matrix{} : as_rows(tensor, layer_.batch_sizes[0], units_);
  }

  // Calls visit(first row, rows, part), where part(matrix) is the step's block of a packed one.
  template <class Visit>
  void for_each(bool backward, const Visit& visit) const {
    const bool descends = backward != layer_.reverse;
    const std::size_t steps = layer_.batch_sizes.size();
    i64 done = 0;
    for (std::size_t step = 0; step < steps; ++step) {
      check_interrupt();
      const i64 count = layer_.batch_sizes[descends ? steps - 1 - step : step];
      const i64 first = descends ? rows_ - done - count : done;
      visit(first, count, [&](const Matrix& all) {
        return all.data == nullptr ? all : all.row_range(first, count);
      });
      done += count;
    }
  }

 private:
  const Recurrence& layer_;
  i64 units_;
  i64 rows_;
};

Tensor batch_of_rows(const Tensor& matrix, i64 first, i64 count) {
  return matrix.narrowed(0, first, count).with_unit(0);
}

}  // namespace

Matrix as_rows(const Tensor& tensor, i64 rows, i64 columns) {
  const bool repeats = tensor.rank() == 1;
  require_shape(tensor.sizes, repeats ? Dims{columns} : Dims{rows, columns}, "a cell's operand");
  return {tensor.data, rows, columns, repeats ? 0 : tensor.strides[0], tensor.strides[!repeats],
          tensor.dtype};
}

void step_cell(const Queue& queue, DType dtype, const CellOperands& operands) {
  launch_cell<CellStep>(queue, dtype, operands);
}

void differentiate_cell(const Queue& queue, DType dtype, const CellGradientOperands& operands) {
  launch_cell<CellGradient>(queue, dtype, operands);
}

void recur(const Queue& queue, const Recurrence& layer, const Tensor& output,
           const Tensor& from_input, const std::optional<Tensor>& bias) {
  const Steps steps(layer);
  const DType dtype = layer.weight.dtype;
  const i64 sequences = layer.hidden.sizes[0];
  const i64 columns = layer.weight.sizes[0];
  const Tensor products = Tensor::empty(queue, dtype, {sequences, columns});
  const Tensor weight = layer.weight.transposed(0, 1).with_unit(0);
  const Matrix inputs = steps.packed(from_input, gates_of(layer.cell));
  const Matrix outputs = steps.packed(output);
  const Matrix gates = steps.packed(layer.gates, kept_gates_of(layer.cell));
  const Matrix kept_hidden = steps.packed(layer.kept_hidden);
  const Matrix kept_memory = steps.packed(layer.kept_memory);
  CellOperands operands{.cell = layer.cell,
                        .width = layer.hidden.sizes[1],
                        .from_hidden = as_rows(products, sequences, columns),
                        .hidden_bias = bias ? as_rows(*bias, sequences, columns) : Matrix{},
                        .old_hidden = steps.state(layer.hidden),
                        .old_cell = steps.state(layer.memory),
                        .new_hidden = steps.state(layer.hidden),
                        .new_cell = steps.state(layer.memory)};
  steps.for_each(false, [&](i64 /*first*/, i64 count, const auto& part) {
    multiply(queue, {.result = batch_of_rows(products, 0, count),
                     .left = batch_of_rows(layer.hidden, 0, count),
                     .right = weight,
                     .allows_tf32 = layer.allows_tf32});
    operands.rows = count;
    operands.from_input = part(inputs);
    operands.output = part(outputs);
    operands.gates = part(gates);
    operands.kept_hidden = part(kept_hidden);
    operands.kept_cell = part(kept_memory);
    step_cell(queue, dtype, operands);
  });
}

void recur_backward(const Queue& queue, const Recurrence& layer, const Tensor& of_from_input,
                    const Tensor& of_from_hidden, const Tensor& of_output) {
  const Steps steps(layer);
  const Tensor weight = layer.weight.with_unit(0);
  const Matrix of_inputs = steps.packed(of_from_input, gates_of(layer.cell));
  const Matrix of_products = steps.packed(of_from_hidden, gates_of(layer.cell));
  const Matrix of_outputs = steps.packed(of_output);
  const Matrix gates = steps.packed(layer.gates, kept_gates_of(layer.cell));
  const Matrix kept_hidden = steps.packed(layer.kept_hidden);
  const Matrix kept_memory = steps.packed(layer.kept_memory);
  CellGradientOperands operands{.cell = layer.cell,
                                .width = layer.hidden.sizes[1],
                                .of_new_hidden = steps.state(layer.hidden),
                                .of_new_cell = steps.state(layer.memory),
                                .of_old_hidden = steps.state(layer.hidden),
                                .of_old_cell = steps.state(layer.memory)};
  steps.for_each(true, [&](i64 first, i64 count, const auto& part) {
    operands.rows = count;
    operands.gates = part(gates);
    operands.old_hidden = part(kept_hidden);
    operands.old_cell = part(kept_memory);
    operands.of_output = part(of_outputs);
    operands.of_from_input = part(of_inputs);
    operands.of_from_hidden = part(of_products);
    differentiate_cell(queue, layer.weight.dtype, operands);
    const Tensor of_hidden = batch_of_rows(layer.hidden, 0, count);
    multiply(queue, {.result = of_hidden,
                     .left = batch_of_rows(of_from_hidden, first, count),
                     .right = weight,
                     .addend = layer.cell == Cell::gru ? std::optional(of_hidden) : std::nullopt,
                     .allows_tf32 = layer.allows_tf32});
  });
}

}  // namespace smalt::tensor
