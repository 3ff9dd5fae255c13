// The multilayer perceptron: the choice between its fused and layer-by-layer kernels.
#pragma once

#include "nn/encoding/encoding.hpp"
#include "nn/mlp/settings.hpp"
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
  int members = 1;  // See JetPass. There may be several only if Mlp::fuses_jets().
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

  const MlpShape& shape() const { return settings_.shape; }
  void initialize(Pcg32& random, std::span<float> parameters) const {
    settings_.initialize(random, parameters);
  }
  std::vector<ParameterBlock> parameter_blocks() const;

  // Whether float16 inputs with an Inputs::overflow are faster than float32 ones.
  bool reads_overflow(int order) const;
  bool fuses_jets(JetForm form, Loss loss = Loss::external) const;
  bool fuses_jets(const Inputs& inputs, Loss loss = Loss::external) const;

  void forward(Workspace& workspace, MlpCall call) const;
  void backward(Workspace& workspace, MlpCall call) const;
  // These two are only for a form that is fused.
  void forward(Workspace& workspace, JetPass pass) const;
  void backward(Workspace& workspace, JetPass pass, View<float> gradient, bool accumulate) const;

 private:
  bool fuses_values(const MlpCall& call) const;
  void scale_by_frequency(const Workspace& workspace, View<const float> from, View<float> to,
                          i64 length, i64 stride) const;
  View<const float> with_frequency(Workspace& workspace, View<const float> parameters) const;
  void sum_partials(const Workspace& workspace, const Partials& partials,
                    const Objective& objective, View<float> gradient, bool accumulate) const;

  MlpSettings settings_;
  std::unique_ptr<FusedMlp> fused_;
  std::unique_ptr<FusedJets> jets_;
};

// The portable MLP, for any shape and any order of derivative.
void forward_layerwise(Workspace& workspace, const MlpShape& shape, const MlpCall& call);
Partials backward_layerwise(Workspace& workspace, const MlpShape& shape, const MlpCall& call);

}  // namespace smalt::nn
