// The multilayer perceptron: parsing, and the choice between fused and layer-by-layer kernels.
#pragma once

#include "nn/encoding/encoding.hpp"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::nn {

// What a backward pass differentiates.
struct Objective {
  Loss loss = Loss::external;
  Matrix target;
  float scale = 1;    // Multiplies the loss, after the sum.
  View<float> value;  // Receives the loss. Optional, as is the status.
  View<i64> status;   // Told if the loss or the gradient is not finite.
};

// One MLP call. Absent results have null pointers.
struct MlpCall {
  Inputs inputs;
  InputMap map;
  Planes output;
  Objective objective;
  Planes input_gradient;
  View<float> gradient;
  bool accumulate = false;  // Into `gradient` and the loss.
};

class Mlp {
 public:
  Mlp(Device device, const Config& config, int inputs, int outputs, DType precision);

  // tiny-dpcpp-nn's name, which brings that library's defaults.
  static bool is_swiftnet(const Config& config) { return config.names("otype", "SwiftNetMLP"); }

  const MlpShape& shape() const { return shape_; }
  void initialize(Pcg32& random, std::span<float> parameters) const;
  std::vector<ParameterBlock> parameter_blocks() const;

  void forward(Workspace& workspace, const MlpCall& call) const;
  void backward(Workspace& workspace, const MlpCall& call) const;

 private:
  std::optional<MlpPass> fused_pass(Workspace& workspace, const MlpCall& call) const;

  MlpShape shape_;
  TunedNetworks* tuned_;
  std::unique_ptr<FusedMlp> fused_;
};

// The portable MLP, for any shape and any order of derivative.
void forward_layerwise(Workspace& workspace, const MlpShape& shape, const MlpCall& call);
Partials backward_layerwise(Workspace& workspace, const MlpShape& shape, const MlpCall& call);

}  // namespace smalt::nn
