// An encoding, and the MLP that it feeds if there is one.
#pragma once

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

  void forward(Workspace& workspace, const Inputs& inputs, const Matrix& output) const;
  // Overwrites the gradients that are present. That of the input must be row-major float32.
  void backward(Workspace& workspace, const Inputs& inputs, const Objective& objective,
                const Gradients& gradients) const;

 private:
  template <class Body>
  void for_each_chunk(Workspace& workspace, const Inputs& inputs, const Body& body) const;
  void launch_forward(Workspace& workspace, const Inputs& inputs, const Matrix& output) const;
  void launch_backward(Workspace& workspace, const Inputs& inputs, const Objective& objective,
                       const Gradients& gradients) const;
  Inputs for_encoding(Inputs inputs) const;
  MlpCall encode(Workspace& workspace, const Inputs& inputs) const;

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
