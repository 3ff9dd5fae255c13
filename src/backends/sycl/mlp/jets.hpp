// The MLP of any shape, on values or on jets, in one launch. A group takes a block of samples
// through every layer, the loss and back. Each component of a jet is one more row of the products.
// The block's activations lie in the group's own part of device memory, which stays in cache.
#pragma once

#include "backends/sycl/linalg/block_product.hpp"
#include "kernels/nn/mlp_jets.hpp"

namespace smalt::intel {

// Task t serves member t / parts of an ensemble, and adds to partial sum t % parts.
struct JetArguments {
  static constexpr int kRows = 2 * Block::kSide;  // Of a block: its samples' components.

  nn::MlpShape shape;
  nn::JetPass pass;
  bool is_backward;
  int parts;
  View<float> memory;  // An equal share for each group.

  constexpr i64 tasks() const { return i64{parts} * pass.members; }
  constexpr int samples() const { return kRows / pass.form.components(); }
  constexpr int widest() const { return max(shape.width + shape.inputs, shape.outputs); }
  // Each is kRows x widest(). A backward pass keeps every layer's operand and sums.
  constexpr int arrays() const { return 3 + 2 * (is_backward ? shape.layers() : 1); }
  constexpr i64 floats_per_group() const { return i64{arrays()} * kRows * widest(); }
  constexpr Split split() const { return Split::with_digits_of(shape.precision); }
  constexpr i64 scratch_bytes() const {
    return round_up(i64{sizeof(*this)}, Group::kScratchAlignment) + Block::scratch_bytes(split());
  }
};

// A block's work is a series of steps, each some elementwise work and then perhaps a product. As
// one loop it holds the product's code once, and compiles several times as fast.
template <class Unit>
class JetWorker {
 public:
  SMALT_INLINE JetWorker(const JetArguments& plan, const Group& group,
                         const BlockProduct<Unit>& blocks, i64 task)
      : plan_(plan),
        shape_(plan.shape),
        pass_(plan.pass),
        group_(group),
        blocks_(blocks),
        member_(task / plan.parts),
        part_(task % plan.parts) {}

  SMALT_INLINE void run() {
    const int steps = shape_.layers() + 3 + (plan_.is_backward ? 2 * shape_.layers() + 2 : 0);
    const i64 end = (member_ + 1) * pass_.rows_each();
    const i64 start = member_ * pass_.rows_each() + part_ * plan_.samples();
    for (const i64 first : Range(start, end, i64{plan_.parts} * plan_.samples())) {
      first_ = first;
      count_ = static_cast<int>(min(end - first, i64{plan_.samples()}));
      for (int step = 0; step < steps; ++step) {
        const Product product = begin_step(step);
        group_.barrier();
        multiply(product);
      }
    }
    const float loss = group_.sum(loss_);
    if (group_.rank() != 0 || member_ != 0 || pass_.partials.empty()) return;
    pass_.partials[part_ * pass_.partial_stride() + pass_.parameters.size()] = loss;
  }

 private:
  // result = left x right^T, or +=.
  struct Product {
    Panels left;
    Panels right;
    Matrix result;
    bool accumulate = false;
  };

  // One unit's components, for one sample.
  struct Jet {
    float* value;
    i64 stride;

    SMALT_INLINE float& operator[](int component) const { return value[component * stride]; }
  };

  SMALT_INLINE bool reaches_inputs() const { return pass_.input_gradient.columns() > 0; }
  SMALT_INLINE const float* parameters() const {
    return &pass_.parameters[member_ * shape_.parameter_count()];
  }
  SMALT_INLINE float* gradient() const {
    return &pass_.partials[part_ * pass_.partial_stride() + member_ * shape_.parameter_count()];
  }
  SMALT_INLINE Panels weights(int layer, bool transposed) const {
    const Matrix matrix = Matrix::row_major(parameters() + shape_.weight_offset(layer),
                                            shape_.units(layer), shape_.fan_in(layer));
    return {transposed ? matrix.transposed() : matrix, shape_.precision};
  }

  // The rows of each component follow those of the one before.
  SMALT_INLINE Matrix array(int number, int columns) const {
    const i64 start = group_.index() * plan_.floats_per_group() +
                      i64{number} * JetArguments::kRows * plan_.widest();
    return Matrix::row_major(&plan_.memory[start], count_ * pass_.form.components(), columns);
  }
  SMALT_INLINE Matrix inputs() const { return array(0, shape_.inputs); }
  SMALT_INLINE Matrix of_inputs() const { return array(1, shape_.inputs); }
  SMALT_INLINE Matrix outputs() const { return array(2, shape_.outputs); }
  // The units below, then perhaps the inputs. On the way back, the gradient takes their place.
  SMALT_INLINE Matrix operand(int layer) const {
    return array(3 + 2 * (plan_.is_backward ? layer : 0), shape_.fan_in(layer));
  }
  SMALT_INLINE Matrix sums(int layer) const {
    return array(4 + 2 * (plan_.is_backward ? layer : 0), shape_.units(layer));
  }
  SMALT_INLINE Matrix result_of(int layer) const {
    return layer == shape_.hidden_layers ? outputs()
                                         : operand(layer + 1).column_range(0, shape_.units(layer));
  }
  SMALT_INLINE Matrix inputs_within(int layer) const {
    return operand(layer).column_range(shape_.units_below(layer),
                                       shape_.reads_inputs(layer) ? shape_.inputs : 0);
  }

  static SMALT_INLINE float& at(const Matrix& matrix, i64 row, i64 column) {
    return matrix.values<float>()[matrix.offset(row, column)];
  }
  SMALT_INLINE Jet jet(const Matrix& matrix, int sample, int column) const {
    return {&at(matrix, sample, column), count_ * matrix.row_stride};
  }

  // Calls visit(row, column).
  template <class Visit>
  SMALT_INLINE void for_cells(i64 rows, i64 columns, const Visit& visit) const {
    const auto width = static_cast<u32>(columns);
    for (const u32 cell : group_.each(static_cast<u32>(rows) * width)) {
      visit(static_cast<int>(cell / width), static_cast<int>(cell % width));
    }
  }

  SMALT_INLINE void multiply(const Product& product) const {
    const Matrix& result = product.result;
    const auto across = static_cast<int>(ceil_div(result.columns, Block::kSide));
    for (int block = 0; block < ceil_div(result.rows, Block::kSide) * across; ++block) {
      const int top = block / across * Block::kSide;
      const int side = block % across * Block::kSide;
      blocks_.run(product.left.from(top), product.right.from(side),
                  [&](int row, int column, float sum) {
                    float& to = at(result, top + row, side + column);
                    to = product.accumulate ? to + sum : sum;
                  });
    }
  }

  // Does the step's elementwise work, and returns its product.
  SMALT_INLINE Product begin_step(int step) {
    const int layers = shape_.layers();
    const int back = step - (layers + 3);  // Two steps for each layer, from the last.
    if (step == 0) {
      load_inputs();
    } else if (step <= layers + 1) {
      return forward(step - 1);
    } else if (back < 0 && plan_.is_backward) {
      differentiate_loss();
    } else if (back < 0 || back > 2 * layers) {
      store_results();
    } else {
      const int layer = layers - 1 - back / 2;
      return back % 2 == 0 ? find_deltas(layer) : pass_down(layer);
    }
    return {};
  }

  SMALT_INLINE void load_inputs() const {
    for (int c = 0; c < pass_.form.components(); ++c) {
      const Matrix from = pass_.input.of[c];
      const nn::InputMap map{pass_.map.scale, c == 0 ? pass_.map.offset : 0};
      for_cells(count_, shape_.inputs, [&](int sample, int column) {
        const float pad = c == 0 ? nn::InputMap::kPad : 0;
        const bool is_given = from.data != nullptr && column < from.columns;
        const float value =
            nn::finite_or_nan(is_given ? map(from.load(first_ + sample, column)) : pad);
        jet(inputs(), sample, column)[c] =
            c == 0 ? nn::round_digits(shape_.precision, value) : value;
        jet(of_inputs(), sample, column)[c] = 0;
      });
    }
  }

  SMALT_INLINE void store_results() const {
    const nn::Components& results = plan_.is_backward ? pass_.input_gradient : pass_.output;
    const Matrix from = plan_.is_backward ? of_inputs() : outputs();
    const float factor = plan_.is_backward ? pass_.input_gradient_scale * pass_.map.scale : 1;
    for (int c = 0; c < pass_.form.components(); ++c) {
      const Matrix to = results.of[c];
      for_cells(results.has(c) ? count_ : 0, to.columns, [&](int sample, int column) {
        to.store(first_ + sample, column, jet(from, sample, column)[c] * factor);
      });
    }
  }

  // Completes the layer's operand. One past the last layer, that is the outputs.
  SMALT_INLINE Product forward(int layer) const {
    if (layer > 0) activate(layer - 1);
    if (layer == shape_.layers()) return {};
    const Matrix copy = inputs_within(layer);
    for_cells(copy.rows, copy.columns,
              [&](int row, int column) { at(copy, row, column) = at(inputs(), row, column); });
    return {{operand(layer)}, weights(layer, false), sums(layer)};
  }

  SMALT_INLINE void activate(int layer) const {
    const Matrix z = sums(layer);
    const Matrix y = result_of(layer);
    const float* const biases = parameters() + shape_.bias_offset(layer);
    const DType precision = layer < shape_.hidden_layers ? shape_.precision : DType::float32;
    for_cells(count_, z.columns, [&](int sample, int column) {
      float& sum = at(z, sample, column);
      if (shape_.biases) sum += biases[column];
      auto f = nn::differentiate<2>(shape_.activation_of(layer), sum);
      f.of_order[0] = nn::round_digits(precision, f.of_order[0]);
      nn::push_forward(pass_.form, f.of_order, jet(z, sample, column), jet(y, sample, column));
    });
  }

  // Replaces the outputs by the loss's gradient with respect to them.
  SMALT_INLINE void differentiate_loss() {
    const Matrix y = outputs();
    for (int c = 0; c < pass_.form.components(); ++c) {
      const Matrix target = pass_.output.of[c];
      for (const int sample : group_.each(count_)) {
        const float brightness =
            pass_.loss == nn::Loss::relative_l2_luminance
                ? nn::luminance(shape_.outputs, [&](int column) { return at(y, sample, column); })
                : 0;
        for (int column = 0; column < shape_.outputs; ++column) {
          float& value = jet(y, sample, column)[c];
          const float given = target.data == nullptr ? 0 : target.load(first_ + sample, column);
          const nn::LossTerm term = nn::loss_term(pass_.loss, value, given, brightness);
          loss_ += term.value;
          value = term.gradient;
        }
      }
    }
  }

  // Shares out the gradient of the operand above, between the inputs and this layer, which is -1
  // at the end. The product is the gradient of the layer's weights.
  SMALT_INLINE Product find_deltas(int layer) const {
    if (layer < shape_.hidden_layers && reaches_inputs()) {
      const Matrix share = inputs_within(layer + 1);
      for_cells(share.rows, share.columns, [&](int row, int column) {
        at(of_inputs(), row, column) += at(share, row, column);
      });
    }
    if (layer < 0) return {};
    const Matrix z = sums(layer);
    const Matrix deltas = result_of(layer);
    for_cells(count_, z.columns, [&](int sample, int column) {
      const auto f = nn::differentiate<3>(shape_.activation_of(layer), at(z, sample, column));
      nn::pull_back(pass_.form, f.of_order, jet(z, sample, column), jet(deltas, sample, column));
    });
    if (pass_.partials.empty()) return {};
    return {{deltas.transposed()},
            {operand(layer).transposed()},
            Matrix::row_major(gradient() + shape_.weight_offset(layer), shape_.units(layer),
                              shape_.fan_in(layer)),
            true};
  }

  // Sums the gradient of the layer's biases. The product is that of its operand.
  SMALT_INLINE Product pass_down(int layer) const {
    const Matrix deltas = result_of(layer);
    const bool sums_biases = shape_.biases && !pass_.partials.empty();
    for (const int column : group_.each(sums_biases ? shape_.units(layer) : 0)) {
      float total = 0;
      for (int sample = 0; sample < count_; ++sample) total += at(deltas, sample, column);
      gradient()[shape_.bias_offset(layer) + column] += total;
    }
    if (layer == 0 && !reaches_inputs()) return {};
    return {{deltas}, weights(layer, true), operand(layer)};
  }

  const JetArguments& plan_;
  const nn::MlpShape& shape_;
  const nn::JetPass& pass_;
  const Group& group_;
  BlockProduct<Unit> blocks_;
  i64 member_;
  i64 part_;
  i64 first_ = 0;  // Of the block's samples.
  int count_ = 0;
  float loss_ = 0;
};

template <class Unit>
struct MlpJets : JetArguments, TileKernel<Unit> {
  // An index into the arguments that is not a constant, even that of a copying loop, would make
  // every member keep them on its stack. So the group shares one copy.
  void operator()(Group& group) const {
    const View<JetArguments> shared = group.scratch<JetArguments>(1);
    if (group.rank() == 0) {
      const auto* const bytes = reinterpret_cast<const u8*>(static_cast<const JetArguments*>(this));
      SMALT_UNROLL
      for (int at = 0; at < int{sizeof(JetArguments)}; at += sizeof(u64)) {
        __builtin_memcpy(&shared.as<u8>()[at], bytes + at, sizeof(u64));
      }
    }
    group.barrier();
    const BlockProduct<Unit> blocks(group, split());
    for (const i64 task : group.tasks(tasks())) {
      JetWorker<Unit>(shared[0], group, blocks, task).run();
    }
  }
};

}  // namespace smalt::intel
