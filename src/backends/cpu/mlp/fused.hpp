// The CPU's fused MLP: a block of rows goes through the forward pass, the loss and the backward
// pass while it is in cache. `Pairs` selects bf16 dot products; otherwise 16-bit values are rounded
// but held as floats, and deltas keep all of float32.
#pragma once

#include <vector>

#include "backends/cpu/linalg/microkernel.hpp"
#include "backends/cpu/mlp/activations.hpp"
#include "backends/cpu/mlp/pack.hpp"

namespace smalt::cpu {

// Task t takes `task_rows` rows and, in a backward pass, writes partial sum t.
template <bool Pairs>
struct FusedMlp {
  static constexpr const char* kVariant = Pairs ? "fused bf16" : "fused";

  nn::MlpShape shape;
  nn::MlpPass pass;
  const float* weights[2];  // From PackWeights.
  i64 task_rows;
  View<u32> strayed;  // In float16, one word, which is set if a row must be redone; see range.hpp.
  bool only_strays;   // Forward, it then replaces the rows of the output that hold a NaN.

  static i64 block_floats(const nn::MlpShape& shape) {
    return i64{kBlockRows} *
           max(max(shape.inputs, shape.padded_out(0)), round_up(shape.outputs, 16));
  }
  static i64 scratch_floats(const nn::MlpShape& shape, bool backward) {
    if (!backward) return 3 * block_floats(shape);
    return (4 + 2 * shape.layers()) * block_floats(shape) + padded_offset(shape, shape.layers());
  }

  void operator()(Group& group) const {
    Worker worker(*this, group.scratch<float>(group.scratch_capacity<float>()).data());
    for (const i64 task : group.tasks(ceil_div(pass.input.rows, task_rows))) worker.run(task);
    if (worker.strayed()) group.atomic_max(strayed, 0, 1);
  }

 private:
  class Worker;
};

template <bool Pairs>
class FusedMlp<Pairs>::Worker {
 public:
  Worker(const FusedMlp& kernel, float* scratch)
      : kernel_(kernel),
        shape_(kernel.shape),
        pass_(kernel.pass),
        scratch_(scratch),
        slot_size_(block_floats(shape_)),
        backward_(kernel.weights[1] != nullptr) {}

  bool strayed() const { return strayed_; }

  void run(i64 task) {
    const i64 end = min((task + 1) * kernel_.task_rows, pass_.input.rows);
    if (!pass_.partials.empty()) {
      partial_ = pass_.partials.data() + task * shape_.partial_stride();
      std::fill(partial_ + shape_.bias_offset(0), partial_ + shape_.partial_stride(), 0.F);
      std::fill(gradient_accumulator(shape_.hidden_layers), gradient_accumulator(shape_.layers()),
                0.F);  // For its padding.
    }
    losses_.assign(shape_.outputs, 0);
    largest_input_ = 0;
    for (first_ = task * kernel_.task_rows; first_ < end; first_ += kBlockRows) {
      count_ = static_cast<int>(min(end - first_, i64{kBlockRows}));
      look_ahead();
      const Block outputs = forward();
      if (shape_.precision == DType::float16) look_for_strays(outputs);
      if (backward_) {
        backward(outputs, first_ > task * kernel_.task_rows);
      } else if (kernel_.only_strays) {
        store_strays(outputs);
      } else {
        store_block(outputs, pass_.output.row_range(first_, count_));
      }
    }
    strayed_ |= nn::is_tiny(largest_input_);
    if (partial_ != nullptr) write_partial();
  }

 private:
  static constexpr int kPerWord = Pairs ? 2 : 1;

  // The scratchpad is a row of slots, each a block. Slots 0 to 3 serve every layer. In a backward
  // pass each layer has two more, for its inputs and its slopes, and the accumulators of the weight
  // gradients follow them.
  Block block(int slot, int columns) const {
    return {scratch_ + slot * slot_size_, round_up(count_, 16), columns};
  }
  int input_slot(int layer) const { return backward_ ? 4 + 2 * layer : 1 + layer % 2; }
  int used_outputs(int layer) const {
    return layer == shape_.hidden_layers ? shape_.outputs : shape_.width;
  }
  Block slopes(int layer) const { return block(5 + 2 * layer, shape_.padded_out(layer)); }
  float* gradient_accumulator(int layer) const {
    return scratch_ + (4 + 2 * shape_.layers()) * slot_size_ + padded_offset(shape_, layer);
  }

  // Where floats are made on their way to becoming the operand in `slot`.
  Block staging(int slot, int columns) const { return block(Pairs ? 0 : slot, columns); }
  GemmOperand operand(int slot) const {
    float* start = scratch_ + slot * slot_size_;
    return {start, partial_ == nullptr ? nullptr : start + (Pairs ? slot_size_ / 2 : 0)};
  }

  // A ReLU needs no pass of its own: the GEMM's epilogue applies it, and its outputs tell its
  // slopes. That holds unless they are rounded afterwards.
  bool is_fused(int layer) const {
    return layer < shape_.hidden_layers && shape_.activation == nn::Activation::relu &&
           (Pairs || shape_.precision == DType::float32);
  }

  bool has_own_pass(int layer) const {
    return !is_fused(layer) && shape_.activation_of(layer) != nn::Activation::none;
  }

  // Lists what the GEMMs should prefetch: this block's targets and results, and the next one's
  // inputs.
  void look_ahead() {
    upcoming_.clear();
    upcoming_.add((backward_ ? pass_.target : pass_.output).row_range(first_, count_));
    if (pass_.input_gradient.data != nullptr) {
      upcoming_.add(pass_.input_gradient.row_range(first_, count_));
    }
    const i64 next = first_ + count_;
    if (next == pass_.input.rows) return;
    upcoming_.add(pass_.input.row_range(next, min(pass_.input.rows - next, i64{kBlockRows})));
  }

  // The operand in `slot` has `columns` columns, of which the first `used` matter.
  void multiply_by_weights(int layer, int direction, int slot, int columns, int used,
                           const Block& result, const Epilogue& epilogue) {
    block_gemm<Pairs>({result.values, operand(slot).pairs_along_rows,
                       kernel_.weights[direction] + padded_offset(shape_, layer), result.rows,
                       result.columns, ceil_div(used, kPerWord), columns / kPerWord, 1,
                       direction == 0 && shape_.biases, epilogue, &upcoming_});
  }

  // Whether the row of the matrix holds a value of which `is` is true.
  bool any_in_row(const Matrix& matrix, int row, const auto& is) const {
    bool any = false;
    for (i64 c = 0; c < matrix.columns; ++c) any |= is(matrix.load(first_ + row, c));
    return any;
  }

  // A row whose input is not finite has its right result already.
  void look_for_strays(const Block& outputs) {
    const auto has_nan = [](const float* values, int count) {
      return is_nan(largest_magnitude(values, count));
    };
    if (!has_nan(outputs.values, count_ * outputs.columns)) return;
    for (int row = 0; row < count_; ++row) {
      strayed_ |= has_nan(outputs.row(row), shape_.outputs) &&
                  !any_in_row(pass_.input, row, [](float x) { return !is_finite(x); });
    }
  }

  void store_strays(const Block& outputs) const {
    for (int row = 0; row < count_; ++row) {
      if (!any_in_row(pass_.output, row, [](float x) { return is_nan(x); })) continue;
      store_block({outputs.row(row), 1, outputs.columns}, pass_.output.row_range(first_ + row, 1));
    }
  }

  void look_for_tiny_inputs(const Block& inputs) {
    using enum nn::TinyInputs;
    const auto columns = static_cast<int>(pass_.input.columns);
    const auto check =
        nn::tiny_inputs(shape_, columns, pass_.input.dtype, !pass_.map.is_identity());
    for (int row = 0; row < count_ && check == by_row; ++row) {
      float* values = inputs.row(row);
      if (abs(values[0]) < nn::kTinyInput && nn::is_tiny(largest_magnitude(values, columns))) {
        values[0] = nn::quiet_nan();
      }
    }
    for (int row = 0; row < count_ && check == together && partial_ != nullptr; ++row) {
      if (largest_input_ >= nn::kTinyInput) return;
      largest_input_ = max(largest_input_, largest_magnitude(inputs.row(row), columns));
    }
  }

  Block load_inputs() {
    const Block values = staging(input_slot(0), shape_.inputs);
    load_block<true>(pass_.input.row_range(first_, count_), values, nn::InputMap::kPad);
    for (int row = 0; row < count_ && !pass_.map.is_identity(); ++row) {
      std::transform(values.row(row), values.row(row) + pass_.input.columns, values.row(row),
                     pass_.map);
    }
    look_for_tiny_inputs(values);
    return values;
  }

  Block forward() {
    Block values = load_inputs();
    for (int layer = 0; layer < shape_.layers(); ++layer) {
      if (layer == 0 || !is_fused(layer - 1)) {
        Pairs ? pack_pairs(values, operand(input_slot(layer)))
              : round_block(values, shape_.precision);
      }
      const int slot = layer < shape_.hidden_layers || !backward_ ? input_slot(layer + 1) : 1;
      values = staging(slot, shape_.padded_out(layer));
      if (shape_.biases) {
        const float* biases = pass_.parameters.data() + shape_.bias_offset(layer);
        load_block({const_cast<float*>(biases), values.rows, shape_.fan_out(layer), 0}, values, 0);
      }
      multiply_by_weights(layer, 0, input_slot(layer), shape_.padded_in(layer),
                          shape_.fan_in(layer), values,
                          is_fused(layer) ? Epilogue{true, nullptr, operand(slot)} : Epilogue{});
      if (has_own_pass(layer)) {
        activate_all(shape_.activation_of(layer), values.values,
                     backward_ ? slopes(layer).values : nullptr, values.size());
      }
    }
    return values;
  }

  // Replaces the outputs by the loss's gradient with respect to them.
  void differentiate_loss(const Block& outputs) {
    const Block targets = block(3, outputs.columns);
    load_block(pass_.target.row_range(first_, count_), targets, 0);
    // The usual kinds are passed as constants, so that their loops vectorise.
    const auto apply = [&](nn::Loss kind) __attribute__((always_inline)) {
      const int width = shape_.outputs;
      float* __restrict losses = losses_.data();
      for (int row = 0; row < count_; ++row) {
        float* __restrict values = outputs.row(row);
        const float* __restrict wanted = targets.row(row);
        const float brightness = nn::luminance(width, [&](int c) { return values[c]; });
        for (int c = 0; c < width; ++c) {
          const nn::LossTerm term = nn::loss_term(kind, values[c], wanted[c], brightness);
          losses[c] += term.value;
          values[c] = term.gradient;
        }
        std::fill(values + width, values + outputs.columns, 0.F);
      }
    };
    using enum nn::Loss;
    pass_.loss == l2 ? apply(l2) : pass_.loss == external ? apply(external) : apply(pass_.loss);
  }

  void backward(Block deltas, bool accumulate) {
    differentiate_loss(deltas);
    Epilogue epilogue;
    for (int layer = shape_.hidden_layers, slot = 1; layer >= 0; --layer, slot = 3 - slot) {
      if (has_own_pass(layer)) {
        float* __restrict values = deltas.values;
        const float* __restrict kept = slopes(layer).values;
        for (int i = 0, end = count_ * deltas.columns; i < end; ++i) values[i] *= kept[i];
      }
      std::fill(deltas.row(count_), deltas.row(deltas.rows), 0.F);
      if (Pairs && epilogue.packed.pairs_along_rows == nullptr) pack_pairs(deltas, operand(slot));
      if (partial_ != nullptr) accumulate_gradient(layer, deltas, slot, accumulate);
      if (layer == 0 && pass_.input_gradient.data == nullptr) return;
      epilogue = {};
      if (layer > 0 && is_fused(layer - 1)) {
        epilogue.gates = operand(input_slot(layer)).pairs_along_rows;
        if (!shape_.biases) epilogue.packed = operand(3 - slot);  // Their gradients need floats.
      }
      const int columns = deltas.columns;
      deltas = staging(3 - slot, shape_.padded_in(layer));
      multiply_by_weights(layer, 1, slot, columns, used_outputs(layer), deltas, epilogue);
    }
    const float factor = pass_.input_gradient_scale * pass_.map.scale;
    for (int i = 0, end = deltas.size(); i < end; ++i) deltas.values[i] *= factor;
    store_block(deltas, pass_.input_gradient.row_range(first_, count_));
  }

  // The weights' gradient += deltas^T * inputs, and the biases' += the sums of the deltas' columns.
  void accumulate_gradient(int layer, const Block& deltas, int slot, bool accumulate) {
    block_gemm<Pairs>({gradient_accumulator(layer),
                       operand(slot).pairs_along_columns,
                       operand(input_slot(layer)).pairs_along_columns,
                       round_up(used_outputs(layer), 8),
                       shape_.padded_in(layer),
                       deltas.rows / kPerWord,
                       1,
                       deltas.columns,
                       accumulate,
                       {},
                       &upcoming_});
    for (int row = 0; row < count_ && shape_.biases; ++row) {
      float* biases = partial_ + shape_.bias_offset(layer);
      std::transform(biases, biases + shape_.fan_out(layer), deltas.row(row), biases, std::plus{});
    }
  }

  void write_partial() const {
    for (int layer = 0; layer < shape_.layers(); ++layer) {
      store_block({gradient_accumulator(layer), shape_.padded_out(layer), shape_.padded_in(layer)},
                  Matrix::row_major(partial_ + shape_.weight_offset(layer), shape_.fan_out(layer),
                                    shape_.fan_in(layer)));
    }
    for (const float loss : losses_) partial_[shape_.parameter_count()] += loss;
  }

  const FusedMlp& kernel_;
  const nn::MlpShape& shape_;
  const nn::MlpPass& pass_;
  float* scratch_;
  i64 slot_size_;
  bool backward_;
  float* partial_ = nullptr;
  std::vector<float> losses_;  // By column, so that their loop vectorises.
  PrefetchQueue upcoming_;
  i64 first_ = 0;
  int count_ = 0;
  float largest_input_ = 0;  // Of the task, as long as that is tiny.
  bool strayed_ = false;
};

}  // namespace smalt::cpu
