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
  Matrix of_values;   // Optional, over jets; see Module::backward.

  Objective row_range(i64 first, i64 count) const {
    Objective part = *this;
    part.target = target.row_range(first, count);
    if (of_values.data != nullptr) part.of_values = of_values.row_range(first, count);
    return part;
  }
  // An external loss's gradient, as a backward pass on jets takes it.
  Planes planes(int highest) const {
    Planes gradient;
    gradient.plane[highest] = of_values;
    gradient.plane[0] = target;
    return gradient;
  }
};

// One MLP call. Absent results have null pointers.
struct MlpCall {
  Inputs inputs;
  int members = 1;  // See JetPass. There may be several only if Mlp::fuses_members().
  InputMap map;
  Planes output;
  Objective objective;
  Planes input_gradient;
  View<float> gradient;
  bool accumulate = false;  // Into `gradient` and the loss.
  Tape tape;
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
  bool fuses_jets(JetForm form) const { return streams(form) || holds_jets(form, Loss::external); }
  bool fuses_members(const Inputs& inputs) const;
  i64 most_rows(int components) const;  // In one call.
  i64 tape_bytes(i64 rows, int segment) const;

  void forward(Workspace& workspace, MlpCall call) const;
  void backward(Workspace& workspace, MlpCall call) const;
  // These two are only for a form that is fused.
  void forward(Workspace& workspace, JetPass pass) const;
  void backward(Workspace& workspace, JetPass pass, View<float> gradient, bool accumulate) const;

 private:
  bool streams(JetForm form) const { return streamed_ && streamed_->serves(form); }
  bool streams(const MlpCall& call) const;
  bool may_stream_varying(const MlpCall& call) const;
  bool holds_values(const MlpCall& call) const;
  bool holds_jets(JetForm form, Loss loss) const { return jets_ && jets_->serves(form, loss); }
  bool holds_jets(const Inputs& inputs, Loss loss) const;
  void scale_by_frequency(const Workspace& workspace, View<const float> from, View<float> to,
                          i64 length, i64 stride) const;
  View<const float> with_frequency(Workspace& workspace, View<const float> parameters) const;
  void sum_partials(const Workspace& workspace, const Partials& partials,
                    const Objective& objective, View<float> gradient, bool accumulate) const;

  MlpSettings settings_;
  std::unique_ptr<FusedMlp> fused_;
  std::unique_ptr<FusedJets> jets_;
  std::unique_ptr<StreamedMlp> streamed_;
};

// The portable MLP, for any shape and any order of derivative.
void forward_layerwise(Workspace& workspace, const MlpShape& shape, const MlpCall& call);
Partials backward_layerwise(Workspace& workspace, const MlpShape& shape, const MlpCall& call);

}  // namespace smalt::nn
