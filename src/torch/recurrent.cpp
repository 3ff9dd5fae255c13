// Recurrent cells, and the whole layers that smalt/torch/_recurrent.py differentiates.
#include "tensor/recurrent.hpp"

#include <ATen/Context.h>

#include "call.hpp"

namespace smalt::shim {
namespace {

// A call's matrices, which share one floating type and one number of rows.
class CellCall {
 public:
  CellCall(Call& call, std::string_view state, int widths)
      : call_(call), dtype_(call.tensor(state).scalar_type()) {
    const at::Tensor& given = call.tensor(state);
    TORCH_CHECK(given.dim() == 2, state, " must be a matrix, but has shape ", given.sizes());
    rows = given.size(0);
    width = given.size(1) / widths;
  }

  Matrix input(std::string_view name, int gates = 1) const {
    if (!call_.has(name)) return {};
    TORCH_CHECK(call_.tensor(name).dtype() == dtype_, name, " must be ", dtype_, ", but is ",
                call_.tensor(name).dtype());
    return as_rows(call_.input(name), rows, gates * width);
  }
  Tensor result(int gates = 1) const {
    return call_.view(call_.result({rows, gates * width}, dtype_));
  }
  Matrix matrix(const Tensor& tensor) const { return as_rows(tensor, rows, tensor.sizes[1]); }

  // Gives a bias's gradient, if there is one.
  void give_sums(const Tensor& of_products) const {
    if (!call_.flag("has_bias")) return call_.give(at::Tensor());
    reduce(call_.queue(), Fold::sum, call_.view(call_.result({of_products.sizes[1]}, dtype_)),
           of_products);
  }

  i64 rows;
  i64 width;

 private:
  Call& call_;
  ScalarType dtype_;
};

// A GRU's workspace ends in its old state.
void fused_cell(Call& call) {
  const Cell cell = call.has("cx") ? Cell::lstm : Cell::gru;
  const CellCall step(call, cell == Cell::lstm ? "cx" : "hx", 1);
  CellOperands operands{.cell = cell,
                        .rows = step.rows,
                        .width = step.width,
                        .from_input = step.input("input_gates", gates_of(cell)),
                        .from_hidden = step.input("hidden_gates", gates_of(cell)),
                        .input_bias = step.input("input_bias", gates_of(cell)),
                        .hidden_bias = step.input("hidden_bias", gates_of(cell)),
                        .old_hidden = step.input("hx"),
                        .old_cell = step.input("cx"),
                        .new_hidden = step.matrix(step.result())};
  if (cell == Cell::lstm) operands.new_cell = step.matrix(step.result());
  operands.gates = step.matrix(step.result(cell == Cell::lstm ? 4 : 5));
  if (cell == Cell::gru)
    operands.kept_hidden = operands.gates.column_range(4 * step.width, step.width);
  step_cell(call.queue(), operands.gates.dtype, operands);
}

void fused_cell_backward(Call& call) {
  const Cell cell = call.has("cx") ? Cell::lstm : Cell::gru;
  const int kept = cell == Cell::lstm ? 4 : 5;
  const CellCall step(call, "workspace", kept);
  const Tensor of_input = step.result(gates_of(cell));
  const Tensor of_hidden = cell == Cell::gru ? step.result(gates_of(cell)) : of_input;
  const Matrix of_state = step.matrix(step.result());
  const Matrix gates = step.input("workspace", kept);
  differentiate_cell(
      call.queue(), gates.dtype,
      {.cell = cell,
       .rows = step.rows,
       .width = step.width,
       .gates = gates,
       .old_hidden = cell == Cell::gru ? gates.column_range(4 * step.width, step.width) : Matrix{},
       .old_cell = step.input("cx"),
       .of_new_hidden = step.input("grad_hy"),
       .of_new_cell = step.input("grad_cy"),
       .of_from_input = step.matrix(of_input),
       .of_from_hidden = step.matrix(of_hidden),
       .of_old_hidden = of_state,
       .of_old_cell = of_state});
  step.give_sums(of_input);
  if (cell == Cell::gru) step.give_sums(of_hidden);
}

void recurrent_layer(Call& call) {
  const std::vector<i64> batch_sizes = call["batch_sizes"].toIntVector();
  const Recurrence layer{.cell = static_cast<Cell>(call.integer("cell")),
                         .batch_sizes = batch_sizes,
                         .reverse = call.flag("reverse"),
                         .allows_tf32 = at::globalContext().float32Precision(
                                            at::Float32Backend::CUDA, at::Float32Op::RNN) ==
                                        at::Float32Precision::TF32,
                         .weight = call.input("weight"),
                         .hidden = call.input("hidden"),
                         .memory = call.input("memory"),
                         .gates = call.input("gates"),
                         .kept_hidden = call.input("kept_hidden"),
                         .kept_memory = call.input("kept_memory")};
  if (call.has("of_output")) {
    return recur_backward(call.queue(), layer, call.input("of_from_input"),
                          call.input("of_from_hidden"), call.input("of_output"));
  }
  recur(call.queue(), layer, call.input("output"), call.input("from_input"),
        call.has("bias") ? std::optional(call.input("bias")) : std::nullopt);
}

const Operators kRecurrentOperators{
    {"_thnn_fused_lstm_cell. _thnn_fused_gru_cell.", fused_cell},
    {"_thnn_fused_lstm_cell_backward_impl. _thnn_fused_gru_cell_backward.", fused_cell_backward},
    {"smalt_device::recur_ smalt_device::recur_backward_", recurrent_layer},
};

}  // namespace
}  // namespace smalt::shim
