// An encoding, and the MLP that it feeds if there is one.
#pragma once

#include <algorithm>

#include "nn/mlp/mlp.hpp"
#include "runtime/jit/rehearsal.hpp"

namespace smalt::nn {

// The flat parameters are the MLP's, then the encoding's.
class Network {
 public:
  struct Description {
    int inputs;
    std::optional<int> outputs;  // Present with a network.
    Config encoding;
    std::string_view default_encoding;
    std::optional<Config> network;
    DType precision;
  };

  Network(Device device, const Description& description);

  Device device() const { return device_; }
  int inputs() const { return inputs_; }
  int outputs() const { return mlp_ ? mlp_->shape().outputs : encoding_->width(); }
  const Encoding& encoding() const { return *encoding_; }
  const std::optional<Mlp>& mlp() const { return mlp_; }

  i64 mlp_parameters() const { return mlp_parameters_; }
  i64 parameter_count() const { return mlp_parameters_ + encoding_->parameter_count(); }
  std::vector<float> initial_parameters(u64 seed) const;
  std::vector<ParameterBlock> parameter_blocks() const;

  // Whether one call should take a whole ensemble, laid out as JetPass says. Only then may
  // `members` be more than 1.
  bool fuses_ensemble(const Inputs& inputs, i64 members) const;
  i64 tape_bytes(i64 rows, int segment) const;
  void forward(Workspace& workspace, const Inputs& inputs, const Matrix& output, int members = 1,
               Tape tape = {}) const;
  // Overwrites the gradients that are present. That of the input must be row-major float32.
  void backward(Workspace& workspace, const Inputs& inputs, const Objective& objective,
                const Gradients& gradients, int members = 1, Tape tape = {}) const;

  // The same for inputs of order 0, with every axis in one pass of the MLP. The last two are
  // only for derivatives that are fused.
  bool fuses(const AxisDerivatives& wanted) const;
  void forward_along_axes(Workspace& workspace, const Inputs& inputs,
                          const AxisDerivatives& results) const;
  void backward_along_axes(Workspace& workspace, const Inputs& inputs,
                           const AxisDerivatives& upstream, const Gradients& gradients) const;

 private:
  class AxisPass;

  i64 chunk_rows(int components) const;
  // Calls body(memory, chunk, its first row).
  template <class Body>
  void for_each_chunk(Workspace& workspace, const Inputs& inputs, int components,
                      const Body& body) const {
    const i64 chunk = chunk_rows(components);
    for (i64 first = 0; first < inputs.rows(); first += chunk) {
      Workspace memory = workspace.nested();
      body(memory, inputs.row_range(first, std::min(chunk, inputs.rows() - first)), first);
    }
  }
  void launch_forward(Workspace& workspace, const Inputs& inputs, const Matrix& output, int members,
                      Tape tape) const;
  void launch_backward(Workspace& workspace, const Inputs& inputs, const Objective& objective,
                       const Gradients& gradients, int members, Tape tape) const;
  // Clears what the encoding will add to, and returns the MLP's part of the parameters' gradient.
  View<float> prepare_gradients(const Workspace& workspace, const Inputs& inputs,
                                const Gradients& gradients, int members) const;
  Gradients for_encoding(Gradients gradients, i64 first_row, i64 rows) const;
  Inputs for_encoding(Inputs inputs) const;
  MlpCall encode(Workspace& workspace, const Inputs& inputs, int members) const;

  Device device_;
  int inputs_;
  std::unique_ptr<Encoding> encoding_;
  std::optional<Mlp> mlp_;
  i64 mlp_parameters_ = 0;
  std::optional<InputMap> input_map_;  // Present if the MLP does the encoding's work.
  Rehearsals forwards_;
  Rehearsals backwards_;
};

// Throws unless `matrix` has `columns` columns of 16- or 32-bit floats, and `rows` rows if given.
void check_matrix(const Matrix& matrix, std::string_view what, int columns,
                  std::optional<i64> rows = std::nullopt);

}  // namespace smalt::nn
