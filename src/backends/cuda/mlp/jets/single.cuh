// A network of one tiny layer, on jets. Padded for the tensor cores it would be nearly all zeros,
// so here a thread takes whole rows, with the weights and their gradient in its registers.
#pragma once

#include "backends/cuda/mlp/jets/arguments.cuh"

namespace smalt::cuda {

template <JetPlan P>
struct SingleLayer {
  static constexpr int kComponents = P.form.components();
  static constexpr int kOrder = P.form.order();
  static constexpr int kColumns = P.input.columns;
  static constexpr int kOutputs = P.shape.outputs;
  static constexpr int kPadded = P.shape.inputs;
  static constexpr int kParameters = P.shape.parameter_count();
  static constexpr int kFirstBias = P.shape.bias_offset(0);

  // The last column is for the padding's ones and the bias together.
  using Weights = float[kOutputs][kColumns + 1];
  using Row = float[kColumns][kComponents];

  JetArguments arguments;

  SMALT_INLINE void operator()(Group& group) const {
    const nn::JetPass& pass = arguments.pass;
    const int member = blockIdx.x % pass.members;
    const int share = blockIdx.x / pass.members;
    const int rows = static_cast<int>(pass.input.of[0].rows) / pass.members;
    Weights weights;
    load_weights(weights, pass.parameters.data() + member * kParameters);
    Weights gradient = {};
    float loss = 0;
    for (int row = member * rows + share * blockDim.x + threadIdx.x; row < (member + 1) * rows;
         row += gridDim.x / pass.members * blockDim.x) {
      take_row(row, weights, gradient, loss);
    }
    if constexpr (P.sums_gradient) {
      float* partial =
          pass.partials.data() + share * arguments.partial_stride + member * kParameters;
      write_partial(group, partial, gradient);
      loss = group.sum(loss);
      if (threadIdx.x == 0 && member == pass.members - 1) partial[kParameters] = loss;
    }
  }

 private:
  static SMALT_INLINE void load_weights(Weights& weights, const float* parameters) {
    SMALT_UNROLL
    for (int o = 0; o < kOutputs; ++o) {
      weights[o][kColumns] = P.shape.biases ? parameters[kFirstBias + o] : 0;
      SMALT_UNROLL
      for (int i = 0; i < kPadded; ++i) {
        const float weight = nn::round_digits(P.shape.precision, parameters[o * kPadded + i]);
        weights[o][min(i, kColumns)] = i < kColumns ? weight : weights[o][kColumns] + weight;
      }
    }
  }

  // Calls visit(the matrix, its component) for those that are present.
  template <ComponentTypes Types, class Visit>
  static SMALT_INLINE void for_each_of(const nn::Components& array, const Visit& visit) {
    SMALT_UNROLL
    for (int c = 0; c < kComponents; ++c) {
      if (ComponentTypes(Types).has(c)) visit(matrix_of(array, Types, c), c);
    }
  }

  SMALT_INLINE void take_row(int row, const Weights& weights, Weights& gradient,
                             float& loss) const {
    const nn::JetPass& pass = arguments.pass;
    Row x = {};
    for_each_of<P.input>(pass.input, [&](const Matrix& matrix, int c) {
      SMALT_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        const float value = matrix.load(row, i);
        x[i][c] = c == 0 ? nn::round_digits(P.shape.precision, nn::finite_or_nan(pass.map(value)))
                         : nn::finite_or_nan(value * pass.map.scale);
      }
    });
    Row dx = {};
    SMALT_UNROLL
    for (int o = 0; o < kOutputs; ++o) {
      float z[kComponents] = {weights[o][kColumns]};
      for_each_input([&](int i, int c) { z[c] = fma(weights[o][i], x[i][c], z[c]); });
      const auto f = nn::differentiate<kOrder + int{P.backward}>(P.shape.output_activation, z[0]);
      if constexpr (!P.backward) {
        nn::push_forward(P.form, f.of_order, z, z);
        for_each_of<P.output>(pass.output, [&](const Matrix& y, int c) { y.store(row, o, z[c]); });
      } else {
        float delta[kComponents] = {};
        for_each_of<P.output>(pass.output,
                              [&](const Matrix& dy, int c) { delta[c] = dy.load(row, o); });
        const nn::LossTerm term = nn::loss_term(P.loss, f.of_order[0], delta[0], 0);
        loss += term.value;
        delta[0] = term.gradient;
        nn::pull_back(P.form, f.of_order, z, delta);
        gradient[o][kColumns] += delta[0];
        for_each_input([&](int i, int c) {
          gradient[o][i] = fma(delta[c], x[i][c], gradient[o][i]);
          dx[i][c] = fma(delta[c], weights[o][i], dx[i][c]);
        });
      }
    }
    const float factor = pass.input_gradient_scale * pass.map.scale;
    for_each_of<P.input_gradient>(pass.input_gradient, [&](const Matrix& matrix, int c) {
      SMALT_UNROLL
      for (int i = 0; i < kColumns; ++i) matrix.store(row, i, dx[i][c] * factor);
    });
  }

  template <class Visit>
  static SMALT_INLINE void for_each_input(const Visit& visit) {
    SMALT_UNROLL
    for (int item = 0; item < kColumns * kComponents; ++item) {
      visit(item / kComponents, item % kComponents);
    }
  }

  // A thread for each parameter.
  static SMALT_INLINE void write_partial(Group& group, float* partial, const Weights& gradient) {
    const int own = threadIdx.x;
    const int unit = own < kFirstBias ? own / kPadded : own - kFirstBias;
    const int column = own < kFirstBias ? min(own % kPadded, kColumns) : kColumns;
    float total = 0;
    SMALT_UNROLL
    for (int item = 0; item < kOutputs * (kColumns + 1); ++item) {
      const float sum = group.sum(gradient[item / (kColumns + 1)][item % (kColumns + 1)]);
      if (item == unit * (kColumns + 1) + column) total = sum;
    }
    if (own < kParameters) partial[own] = total;
  }
};

}  // namespace smalt::cuda
