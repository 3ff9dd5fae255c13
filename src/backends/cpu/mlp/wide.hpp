// An MLP whose weights outgrow a core's cache. It goes layer by layer, so that the threads share
// each matrix, and its gradient is summed once.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "backends/cpu/linalg/tiled_gemm.hpp"
#include "backends/cpu/mlp/chain_rule.hpp"
#include "backends/cpu/mlp/map_rows.hpp"
#include "backends/cpu/mlp/tape.hpp"
#include "kernels/nn/elementwise.hpp"
#include "smalt/backend/workspace.hpp"

namespace smalt::cpu {

// One call. Its rows go in chunks, whose components are stacked as the rows of one matrix.
class WidePass {
 public:
  static i64 plane_floats(const nn::MlpShape& shape, i64 rows) {
    return rows * units_before(shape, taped_layers(shape));
  }

  // `pass.partials` has one partial sum, or none. With an external loss it may lack the loss's
  // place. If the parameters vary, the components are a Jet's, and there is no tape.
  WidePass(nn::Workspace& workspace, const nn::MlpShape& shape, const nn::JetPass& pass,
           const TapePlanes& tape, bool backward, const nn::ParameterPlanes& varying = {})
      : workspace_(workspace),
        shape_(shape),
        pass_(pass),
        tape_(tape),
        varying_(varying),
        backward_(backward),
        components_(pass.form.components()),
        last_(shape.hidden_layers),
        weights_(pass.parameters.data()),
        sums_(shape.layers()),
        activations_(shape.layers()) {}

  void run() {
    constexpr i64 kChunkFloats = 4 << 20;  // Of one layer.
    const int widest = max(shape_.width, max(shape_.inputs, shape_.outputs));
    const i64 chunk_lines = clamp(kChunkFloats / widest, i64{256}, i64{4096});
    if (shape_.precision != DType::float32) round_weights();
    if (sums_gradients()) clear_padding();
    for (first_ = 0; first_ < pass_.rows_each(); first_ += rows_) {
      rows_ = min(pass_.rows_each() - first_, chunk_lines / components_);
      load_inputs();
      for (int layer = 0; layer < last_ + int{needs_outputs()}; ++layer) forward(layer);
      backward_ ? backward() : store(activations_[last_], shape_.outputs, pass_.output, 1);
    }
  }

 private:
  enum class Array : u8 { inputs, sums, activations, deltas, input_gradient };

  static i64 units_before(const nn::MlpShape& shape, int layer) {
    i64 units = 0;
    for (int earlier = 0; earlier < layer; ++earlier) units += shape.units(earlier);
    return units;
  }

  // No later pass needs the sums of a linear output.
  static int taped_layers(const nn::MlpShape& shape) {
    return shape.hidden_layers + int{shape.output_activation != nn::Activation::none};
  }

  bool sums_gradients() const { return !pass_.partials.empty(); }

  // These two are as in the fused kernel.
  bool needs_outputs() const {
    return !backward_ || pass_.loss != nn::Loss::external ||
           shape_.output_activation != nn::Activation::none;
  }
  bool is_in_epilogue(int layer) const {
    return shape_.activation == nn::Activation::relu && components_ == 1 && layer < last_;
  }

  // The first chunk is the largest. Layers take turns with two arrays, unless theirs must be kept.
  JetArrays stack(Array array, int layer, int units) {
    const bool is_kept = backward_ && array != Array::deltas;
    float*& start = memory_[{array, is_kept ? layer : layer % 2, units}];
    if (start == nullptr) start = workspace_.take<float>(components_ * rows_ * units).data();
    JetArrays arrays;
    for (int c = 0; c < components_; ++c) arrays.of[c] = start + c * rows_ * units;
    return arrays;
  }
  float* on_tape(float* plane, int layer) const {
    return plane + pass_.rows_each() * units_before(shape_, layer) + first_ * shape_.units(layer);
  }
  // Components `first` to `end`, which must be contiguous.
  Matrix lines(const JetArrays& arrays, int units, int first, int end) const {
    return Matrix::row_major(arrays.of[first], (end - first) * rows_, units);
  }

  // Calls visit(the columns of the layer's matrix, their source, whether that is the inputs).
  template <class Visit>
  void for_each_link(int layer, const float* parameters, const Visit& visit) const {
    const Matrix whole = Matrix::row_major(parameters + shape_.weight_offset(layer),
                                           shape_.units(layer), shape_.fan_in(layer));
    const int below = shape_.units_below(layer);
    if (layer > 0) visit(whole.column_range(0, below), activations_[layer - 1], false);
    if (shape_.reads_inputs(layer)) visit(whole.column_range(below, shape_.inputs), inputs_, true);
  }

  void multiply(TiledProduct product, bool accumulate) const {
    if (accumulate) product.addend = product.result;
    product.precision = shape_.precision;
    product.rows_are_a_batch = true;
    product.launch(workspace_.queue());
  }

  static Matrix ones(i64 rows, i64 columns) {
    static constexpr float kOne = 1;
    return {const_cast<float*>(&kOne), rows, columns, 0, 0};
  }

  // Adds the sums of the columns to `result`, or in the first chunk stores them.
  void sum_columns(const Matrix& matrix, float* result) const {
    const Matrices sums{Matrix::row_major(result, 1, matrix.columns)};
    TiledProduct{sums, {ones(1, matrix.rows)}, {matrix}, first_ > 0 ? sums : Matrices{}}.launch(
        workspace_.queue());
  }

  // A Jet's components are sets of directions, and a product's are the sums over the ways to share
  // such a set between its factors. This has the ways in which the weights get some: it calls
  // visit(their derivative, the other factor's component, the product's).
  template <class Visit>
  void for_each_varying(int layer, bool of_inputs, const Visit& visit) const {
    for (int own = 1; own < min(components_, nn::kMaxPlanes); ++own) {
      if (varying_.plane[own].empty()) continue;
      for_each_link(layer, varying_.plane[own].data(),
                    [&](const Matrix& weights, const JetArrays&, bool from_inputs) {
                      for (int other = 0; other < components_ && from_inputs == of_inputs;
                           ++other) {
                        if ((own & other) == 0) visit(weights, other, own | other);
                      }
                    });
    }
  }

  void add_varying_sums(int layer) const {
    const int units = shape_.units(layer);
    for (const bool of_inputs : {false, true}) {
      for_each_varying(layer, of_inputs, [&](const Matrix& weights, int from, int to) {
        const JetArrays& source = of_inputs ? inputs_ : activations_[layer - 1];
        multiply({{lines(sums_[layer], units, to, to + 1)},
                  {lines(source, static_cast<int>(weights.columns), from, from + 1)},
                  {weights.transposed()}},
                 true);
      });
    }
    for (int own = 1; shape_.biases && own < nn::kMaxPlanes; ++own) {
      if (varying_.plane[own].empty()) continue;
      const Matrices sums{lines(sums_[layer], units, own, own + 1)};
      const float* const biases = varying_.plane[own].data() + shape_.bias_offset(layer);
      TiledProduct{sums, {ones(rows_, 1)}, {Matrix::row_major(biases, 1, units)}, sums}.launch(
          workspace_.queue());
    }
  }

  // The transpose of that, for the first `wanted` components of one source.
  void add_varying_gradient(int layer, bool of_inputs, const JetArrays& deltas,
                            const JetArrays& gradient, int wanted) const {
    for_each_varying(layer, of_inputs, [&](const Matrix& weights, int to, int from) {
      if (to >= wanted) return;
      multiply({{lines(gradient, static_cast<int>(weights.columns), to, to + 1)},
                {lines(deltas, shape_.units(layer), from, from + 1)},
                {weights}},
               true);
    });
  }

  void apply_chain_rule(int layer, const JetArrays& gradient, const JetArrays& result) const {
    const i64 size = rows_ * shape_.units(layer);
    ChainRule kernel{shape_.activation_of(layer), pass_.form, size, sums_[layer], gradient, result};
    if (layer < last_) {
      kernel.rounding = shape_.precision;
      kernel.ratios = tape_.ratios == nullptr ? nullptr : tape_.ratios + first_;
      kernel.scaled = tape_.known_gradients;
      kernel.units = shape_.units(layer);
    }
    workspace_.launch_items(kernel, size, 4 * components_);
  }

  void round_weights() {
    const i64 count = shape_.weight_offset(shape_.layers());
    float* const rounded = workspace_.take<float>(count).data();
    workspace_.launch_items(ChainRule{.kind = nn::Activation::none,
                                      .size = count,
                                      .sums = {{const_cast<float*>(weights_)}},
                                      .result = {{rounded}},
                                      .rounding = shape_.precision},
                            count);
    weights_ = rounded;
  }

  // And the biases' gradient, and the loss.
  void clear_padding() const {
    const i64 used = shape_.weight_offset(last_) + i64{shape_.outputs} * shape_.fan_in(last_);
    workspace_.queue().fill(pass_.partials.data() + used, 0,
                            (pass_.partials.size() - used) * i64{sizeof(float)});
  }

  void load(const nn::Components& from, const JetArrays& to, int units,
            nn::MapColumns values) const {
    for (int c = 0; c < components_; ++c) {
      nn::MapColumns task = c == 0 ? values : nn::MapColumns{.map = {values.map.scale, 0}};
      if (from.has(c)) task.from = from.of[c].row_range(first_, rows_);
      task.to = lines(to, units, c, c + 1);
      MapRows::launch(workspace_, task);
    }
  }

  void store(const JetArrays& from, int units, const nn::Components& to, float scale) const {
    for (int c = 0; c < components_; ++c) {
      if (!to.has(c)) continue;
      const Matrix result = to.of[c].row_range(first_, rows_);
      MapRows::launch(workspace_, {lines(from, units, c, c + 1), result, {scale, 0}});
    }
  }

  void load_inputs() {
    inputs_ = stack(Array::inputs, 0, shape_.inputs);
    load(pass_.input, inputs_, shape_.inputs,
         {.map = pass_.map, .pad = nn::InputMap::kPad, .precision = shape_.precision});
  }

  // Of components `first` to `end`. A bias moves only the values.
  void find_sums(int layer, int first, int end) const {
    const int units = shape_.units(layer);
    const Matrix result = lines(sums_[layer], units, first, end);
    bool accumulate = false;
    for_each_link(
        layer, weights_, [&](const Matrix& weights, const JetArrays& source, bool of_inputs) {
          TiledProduct product{{result},
                               {lines(source, static_cast<int>(weights.columns), first, end)},
                               {weights.transposed()}};
          if (shape_.biases && first == 0) {
            product.addend = {
                {const_cast<float*>(pass_.parameters.data()) + shape_.bias_offset(layer), rows_,
                 units, 0}};
          }
          if (is_in_epilogue(layer) && (of_inputs || !shape_.reads_inputs(layer))) {
            product.relu = true;
            product.rounding = shape_.precision;
          }
          multiply(product, std::exchange(accumulate, true));
        });
  }

  void forward(int layer) {
    const int units = shape_.units(layer);
    const bool is_taped = layer < taped_layers(shape_);
    const bool is_all_on_tape = is_taped && tape_.sums[min(components_ - 1, 2)] != nullptr;
    if (!is_all_on_tape) sums_[layer] = stack(Array::sums, layer, units);
    for (int c = 0; is_taped && c < components_ && tape_.sums[c] != nullptr; ++c) {
      sums_[layer].of[c] = on_tape(tape_.sums[c], layer);
    }
    const bool values_go_alone = tape_.known_sums == 0 && shape_.biases;
    if (values_go_alone) find_sums(layer, 0, 1);
    const int known = tape_.known_sums + int{values_go_alone};
    if (known < components_) find_sums(layer, known, components_);
    add_varying_sums(layer);
    activations_[layer] = sums_[layer];
    const bool is_needed = layer == last_
                               ? !backward_ && shape_.output_activation != nn::Activation::none
                               : sums_gradients() || tape_.known_sums < components_;
    if (!is_needed || is_in_epilogue(layer)) return;
    activations_[layer] = stack(Array::activations, layer, units);
    apply_chain_rule(layer, {}, activations_[layer]);
  }

  JetArrays output_deltas() {
    const JetArrays deltas = stack(Array::deltas, last_, shape_.outputs);
    if (pass_.loss == nn::Loss::external) {
      load(pass_.output, deltas, shape_.outputs, {});
      if (needs_outputs()) apply_chain_rule(last_, deltas, deltas);
      return deltas;
    }
    constexpr i64 kRowsOfAGroup = 64;
    const View<float> losses = workspace_.zeros<float>(ceil_div(rows_, kRowsOfAGroup));
    workspace_.queue().launch(nn::EvaluateLoss{pass_.loss, shape_.output_activation,
                                               lines(sums_[last_], shape_.outputs, 0, 1),
                                               pass_.output.of[0].row_range(first_, rows_),
                                               lines(deltas, shape_.outputs, 0, 1), losses, 1},
                              {losses.size()});
    if (sums_gradients()) {
      sum_columns(Matrix::row_major(losses.data(), losses.size(), 1),
                  pass_.partials.data() + shape_.parameter_count());
    }
    return deltas;
  }

  void add_gradients(int layer, const JetArrays& deltas) const {
    const int units = shape_.units(layer);
    for_each_link(layer, pass_.partials.data(),
                  [&](const Matrix& sums, const JetArrays& source, bool) {
                    multiply({{sums},
                              {lines(deltas, units, 0, components_).transposed()},
                              {lines(source, static_cast<int>(sums.columns), 0, components_)}},
                             first_ > 0);
                  });
    if (!shape_.biases) return;
    sum_columns(lines(deltas, units, 0, 1), pass_.partials.data() + shape_.bias_offset(layer));
  }

  // The deltas of `layer`, from those of the layer above it and the weights between them.
  JetArrays pull_back(int layer, const JetArrays& above, const Matrix& weights) {
    const int units = shape_.units(layer);
    const JetArrays deltas = stack(Array::deltas, layer, units);
    JetArrays gradient = deltas;
    for (int i = 0; i < components_ && tape_.gradients[i] != nullptr; ++i) {
      gradient.of[components_ - 1 - i] = on_tape(tape_.gradients[i], layer);
    }
    const int unknown = components_ - tape_.known_gradients;
    TiledProduct product{{lines(gradient, units, 0, unknown)},
                         {lines(above, shape_.units(layer + 1), 0, unknown)},
                         {weights}};
    if (is_in_epilogue(layer)) product.gates = {lines(activations_[layer], units, 0, 1)};
    multiply(product, false);
    if (is_in_epilogue(layer)) return gradient;
    add_varying_gradient(layer + 1, false, above, gradient, components_);
    apply_chain_rule(layer, gradient, deltas);
    return deltas;
  }

  void backward() {
    const int wanted = components_present(pass_.input_gradient);
    const JetArrays of_inputs =
        wanted > 0 ? stack(Array::input_gradient, 0, shape_.inputs) : JetArrays{};
    bool reached_inputs = false;
    JetArrays deltas = output_deltas();
    for (int layer = last_; layer >= 0; --layer) {
      if (sums_gradients()) add_gradients(layer, deltas);
      for_each_link(layer, weights_,
                    [&, own = deltas](const Matrix& weights, const JetArrays&, bool from_inputs) {
                      if (!from_inputs) {
                        deltas = pull_back(layer - 1, own, weights);
                      } else if (wanted > 0) {
                        multiply({{lines(of_inputs, shape_.inputs, 0, wanted)},
                                  {lines(own, shape_.units(layer), 0, wanted)},
                                  {weights}},
                                 std::exchange(reached_inputs, true));
                        add_varying_gradient(layer, true, own, of_inputs, wanted);
                      }
                    });
    }
    store(of_inputs, shape_.inputs, pass_.input_gradient,
          pass_.input_gradient_scale * pass_.map.scale);
  }

  nn::Workspace& workspace_;
  const nn::MlpShape& shape_;
  const nn::JetPass& pass_;
  TapePlanes tape_;
  nn::ParameterPlanes varying_;
  bool backward_;
  int components_;
  int last_;
  const float* weights_;
  std::map<std::tuple<Array, int, int>, float*> memory_;
  i64 first_ = 0;
  i64 rows_ = 0;
  JetArrays inputs_;
  std::vector<JetArrays> sums_;
  std::vector<JetArrays> activations_;
};

}  // namespace smalt::cpu
