// The CPU's MLP of any shape on jets. A block of rows goes forward and back while it is in cache.
// Its components are stacked, so that one GEMM takes them all through a layer.
#pragma once

#include "backends/cpu/linalg/microkernel.hpp"
#include "backends/cpu/mlp/activations.hpp"
#include "backends/cpu/mlp/pack.hpp"

namespace smalt::cpu {

// Task t takes `task_rows` rows of member t % members, and writes that member's part of partial sum
// t / members.
struct JetMlp {
  static constexpr const char* kVariant = "fused";

  nn::MlpShape shape;
  nn::JetPass pass;
  const float* weights[2];  // From PackWeights.
  i64 task_rows;

  // The derivatives of an activation, up to the third, take the room of as many components.
  static constexpr int kDerivatives = 4;

  static int block_rows(nn::JetForm form) { return max(kBlockRows / form.components() & -16, 16); }
  static i64 slot_floats(const nn::MlpShape& shape, nn::JetForm form) {
    int widest = 0;
    for (int layer = 0; layer < shape.layers(); ++layer) {
      widest = max(widest, max(shape.padded_in(layer), shape.padded_out(layer)));
    }
    return i64{block_rows(form)} * max(form.components(), form.order() > 0 ? kDerivatives : 2) *
           widest;
  }
  static i64 scratch_floats(const nn::MlpShape& shape, nn::JetForm form, bool backward) {
    const i64 slots = kSharedSlots + kSlotsEach * (backward ? shape.layers() : 1);
    return slots * slot_floats(shape, form) + (backward ? padded_offset(shape, shape.layers()) : 0);
  }

  void operator()(Group& group) const;

 private:
  // The scratchpad is a row of slots. Some serve every layer. In a backward pass each layer has its
  // own operand, sums and derivatives, and the accumulators of the weight gradients follow those.
  enum SharedSlot : u8 { kInputs, kInputGradient, kEven, kOdd, kSpare, kSharedSlots };
  enum LayerSlot : u8 { kOperand, kSums, kActivation, kSlotsEach };

  class Worker;
};

class JetMlp::Worker {
 public:
  Worker(const JetMlp& kernel, float* scratch)
      : kernel_(kernel),
        shape_(kernel.shape),
        pass_(kernel.pass),
        scratch_(scratch),
        slot_floats_(slot_floats(shape_, pass_.form)),
        components_(pass_.form.components()),
        backward_(kernel.weights[1] != nullptr) {}

  void run(i64 task) {
    member_ = task % pass_.members;
    const i64 share = task / pass_.members;
    const i64 start = member_ * pass_.rows_each() + share * kernel_.task_rows;
    const i64 end = min(start + kernel_.task_rows, (member_ + 1) * pass_.rows_each());
    if (!pass_.partials.empty()) {
      partial_ = pass_.partials.data() + share * pass_.partial_stride() +
                 member_ * shape_.parameter_count();
      std::fill(partial_ + shape_.bias_offset(0), partial_ + shape_.parameter_count(), 0.F);
      std::fill(gradient_accumulator(0), gradient_accumulator(shape_.layers()), 0.F);
    }
    loss_ = 0;
    for (first_ = start; first_ < end; first_ += count_) {
      count_ = static_cast<int>(min(end - first_, i64{block_rows(pass_.form)}));
      rows_ = round_up(count_, 16);
      const Block outputs = forward();
      backward_ ? backward(outputs) : store(outputs, pass_.output);
    }
    if (partial_ != nullptr) write_partial();
  }

 private:
  // The same few columns of one row, in each component of a block.
  struct Element {
    using Lanes __attribute__((vector_size(kVectorBytes), aligned(4), may_alias)) = float;

    float* first;
    int stride;

    Lanes& operator[](int component) const {
      return *reinterpret_cast<Lanes*>(first + component * stride);
    }
  };

  Block block(int slot, int columns) const {
    return {scratch_ + slot * slot_floats_, rows_ * components_, columns};
  }
  Block block(int layer, LayerSlot slot) const {
    return block(kSharedSlots + (backward_ ? layer * kSlotsEach : 0) + slot,
                 slot == kOperand ? shape_.padded_in(layer) : shape_.padded_out(layer));
  }
  Block operand(int layer) const {
    return layer == 0 ? block(kInputs, shape_.inputs) : block(layer, kOperand);
  }
  Block component(const Block& all, int index) const {
    return {all.row(index * rows_), rows_, all.columns};
  }
  float* gradient_accumulator(int layer) const {
    return scratch_ + (kSharedSlots + kSlotsEach * shape_.layers()) * slot_floats_ +
           padded_offset(shape_, layer);
  }

  template <bool Screened>
  void load(const nn::Components& from, const Block& to, float pad) const {
    for (int c = 0; c < components_; ++c) {
      const Block own = component(to, c);
      std::fill_n(own.values, from.has(c) ? 0 : own.size(), 0.F);
      if (from.has(c))
        load_block<Screened>(from.of[c].row_range(first_, count_), own, c == 0 ? pad : 0);
    }
  }

  void store(const Block& from, const nn::Components& to) const {
    for (int c = 0; c < components_; ++c) {
      if (to.has(c)) store_block(component(from, c), to.of[c].row_range(first_, count_));
    }
  }

  void multiply_by_weights(int layer, int direction, const Block& left, int depth,
                           const Block& result, bool accumulate) const {
    const i64 offset =
        member_ * padded_offset(shape_, shape_.layers()) + padded_offset(shape_, layer);
    block_gemm<false>({result.values, left.values, kernel_.weights[direction] + offset, result.rows,
                       result.columns, depth, left.columns, 1, accumulate});
  }

  // Rows past the end repeat the last, so that they are finite if it is.
  void load_inputs() const {
    const Block inputs = operand(0);
    load<true>(pass_.input, inputs, nn::InputMap::kPad);
    for (int line = 0; line < inputs.rows; ++line) {
      float* values = inputs.row(line);
      if (line % rows_ >= count_) {
        std::copy_n(inputs.row(line - 1), inputs.columns, values);
      } else if (!pass_.map.is_identity()) {
        const nn::InputMap map{pass_.map.scale, line < rows_ ? pass_.map.offset : 0};
        std::transform(values, values + pass_.input.of[0].columns, values, map);
      }
    }
    round_block_digits(component(inputs, 0), shape_.precision);
  }

  // Fills `to` with the activations of the layer's sums, and keeps what pull_back() will need.
  void activate(int layer, const Block& to) const {
    const nn::JetForm form = pass_.form;
    const Block sums = block(layer, kSums);
    const int size = rows_ * sums.columns;
    float* const f = block(layer, kActivation).values;
    std::copy_n(sums.values, size, f);
    if (const int order = form.order() + int{backward_}; order <= 1) {
      activate_all(shape_.activation_of(layer), f, order == 0 ? nullptr : f + size, size);
    } else {
      differentiate_all(shape_.activation_of(layer), f, f + size, f + 2 * size, f + 3 * size, size);
    }
    with_constant_form([&](nn::JetForm constant) __attribute__((always_inline)) {
      for (int i = 0; i < size; i += kLanes<float>) {
        nn::push_forward(constant, Element{f + i, size}, Element{sums.values + i, size},
                         Element{to.values + i, size});
      }
    });
  }

  // Turns the gradient of the layer's activations into its deltas.
  void pull_back(int layer, const Block& gradient) const {
    float* const f = block(layer, kActivation).values;
    float* const sums = block(layer, kSums).values;
    const int size = rows_ * gradient.columns;
    with_constant_form([&](nn::JetForm constant) __attribute__((always_inline)) {
      for (int i = 0; i < size; i += kLanes<float>) {
        nn::pull_back(constant, Element{f + i, size}, Element{sums + i, size},
                      Element{gradient.values + i, size});
      }
    });
  }

  // Autograd's forms are passed as constants, so that the loops over their components unroll.
  template <class Body>
  SMALT_INLINE void with_constant_form(const Body& body) const {
    if (components_ == 1) return body(nn::JetForm::of_order(0));
    if (components_ == 2) return body(nn::JetForm::of_order(1));
    pass_.form.mixed ? body(nn::JetForm::of_order(2)) : body(pass_.form);
  }

  Block forward() const {
    load_inputs();
    for (int layer = 0;; ++layer) {
      const Block sums = block(layer, kSums);
      if (shape_.biases) {
        const float* biases = pass_.parameters.data() + member_ * shape_.parameter_count() +
                              shape_.bias_offset(layer);
        load_block({const_cast<float*>(biases), rows_, shape_.fan_out(layer), 0}, sums, 0);
      }
      multiply_by_weights(layer, 0, operand(layer), shape_.fan_in(layer), sums, shape_.biases);
      const bool last = layer == shape_.hidden_layers;
      const bool joined = !last && shape_.reads_inputs(layer + 1);
      const Block activations = last || joined ? block(kSpare, sums.columns) : operand(layer + 1);
      activate(layer, activations);
      if (last) return activations;
      round_block_digits(component(activations, 0), shape_.precision);
      if (joined) join(layer + 1, activations);
    }
  }

  // A skip connection's operand is the units below, then the inputs.
  void join(int layer, const Block& below) const {
    const Block joined = operand(layer);
    for (int line = 0; line < joined.rows; ++line) {
      float* next = std::copy_n(below.row(line), shape_.units_below(layer), joined.row(line));
      next = std::copy_n(operand(0).row(line), shape_.inputs, next);
      std::fill(next, joined.row(line + 1), 0.F);
    }
  }

  // The reverse, for that operand's gradient. The inputs' part is added to theirs.
  void part(int layer, const Block& joined, const Block& below, const Block& inputs) const {
    const int units = shape_.units_below(layer);
    for (int line = 0; line < joined.rows; ++line) {
      const float* values = joined.row(line);
      std::fill(std::copy_n(values, units, below.row(line)), below.row(line + 1), 0.F);
      std::transform(values + units, values + units + inputs.columns, inputs.row(line),
                     inputs.row(line), std::plus{});
    }
  }

  // Fills `deltas` with the last layer's.
  void differentiate_loss(const Block& outputs, const Block& deltas) {
    load<false>(pass_.output, deltas, 0);
    for (int row = 0; row < count_; ++row) {
      const float* values = outputs.row(row);
      const float brightness = nn::luminance(shape_.outputs, [&](int c) { return values[c]; });
      float of_row = 0;
      for (int c = 0; c < shape_.outputs; ++c) {
        const nn::LossTerm term =
            nn::loss_term(pass_.loss, values[c], deltas.row(row)[c], brightness);
        of_row += term.value;
        deltas.row(row)[c] = term.gradient;
      }
      loss_ += of_row;
    }
    pull_back(shape_.hidden_layers, deltas);
    for (int line = 0; line < deltas.rows && shape_.outputs < deltas.columns; ++line) {
      std::fill(deltas.row(line) + shape_.outputs, deltas.row(line + 1), 0.F);
    }
  }

  void backward(const Block& outputs) {
    const auto deltas_of = [&](int layer) {
      return block(kEven + layer % 2, shape_.padded_out(layer));
    };
    differentiate_loss(outputs, deltas_of(shape_.hidden_layers));
    const Block of_inputs = block(kInputGradient, shape_.inputs);
    std::fill_n(of_inputs.values, of_inputs.size(), 0.F);
    for (int layer = shape_.hidden_layers; layer > 0; --layer) {
      accumulate_gradient(layer, deltas_of(layer));
      const bool joined = shape_.reads_inputs(layer);
      const Block gradient = joined ? block(kSpare, shape_.padded_in(layer)) : deltas_of(layer - 1);
      multiply_by_weights(layer, 1, deltas_of(layer), shape_.units(layer), gradient, false);
      if (joined) part(layer, gradient, deltas_of(layer - 1), of_inputs);
      pull_back(layer - 1, deltas_of(layer - 1));
    }
    accumulate_gradient(0, deltas_of(0));
    if (pass_.input_gradient.columns() == 0) return;
    multiply_by_weights(0, 1, deltas_of(0), shape_.units(0), of_inputs, true);
    const float factor = pass_.input_gradient_scale * pass_.map.scale;
    for (int i = 0, end = of_inputs.size(); i < end; ++i) of_inputs.values[i] *= factor;
    store(of_inputs, pass_.input_gradient);
  }

  // A bias moves only the values, so only their deltas count for it.
  void accumulate_gradient(int layer, const Block& deltas) const {
    if (partial_ == nullptr) return;
    block_gemm<false>({gradient_accumulator(layer), deltas.values, operand(layer).values,
                       round_up(shape_.units(layer), 8), shape_.padded_in(layer), deltas.rows, 1,
                       deltas.columns, true});
    float* biases = partial_ + shape_.bias_offset(layer);
    for (int row = 0; row < count_ && shape_.biases; ++row) {
      std::transform(biases, biases + shape_.units(layer), deltas.row(row), biases, std::plus{});
    }
  }

  void write_partial() const {
    for (int layer = 0; layer < shape_.layers(); ++layer) {
      store_block({gradient_accumulator(layer), shape_.padded_out(layer), shape_.padded_in(layer)},
                  Matrix::row_major(partial_ + shape_.weight_offset(layer), shape_.fan_out(layer),
                                    shape_.fan_in(layer)));
    }
    if (member_ == pass_.members - 1)
      partial_[shape_.parameter_count()] = static_cast<float>(loss_);
  }

  const JetMlp& kernel_;
  const nn::MlpShape& shape_;
  const nn::JetPass& pass_;
  float* scratch_;
  i64 slot_floats_;
  int components_;
  bool backward_;
  i64 member_ = 0;
  float* partial_ = nullptr;
  double loss_ = 0;
  i64 first_ = 0;
  int count_ = 0;
  int rows_ = 0;  // `count_`, padded.
};

inline void JetMlp::operator()(Group& group) const {
  Worker worker(*this, group.scratch<float>(group.scratch_capacity<float>()).data());
  for (const i64 task : group.tasks(ceil_div(pass.rows_each(), task_rows) * pass.members)) {
    worker.run(task);
  }
}

}  // namespace smalt::cpu
