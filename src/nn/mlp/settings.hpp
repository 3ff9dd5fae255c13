// Reading an MLP's config, and the initial parameters that it calls for.
#pragma once

#include <optional>
#include <span>

#include "kernels/nn/mlp.hpp"
#include "kernels/nn/pcg32.hpp"
#include "nn/io/config.hpp"

namespace smalt::nn {

struct MlpSettings {
  MlpSettings(const Config& config, int inputs, int outputs, DType precision);

  void initialize(Pcg32& random, std::span<float> parameters) const;

  MlpShape shape;
  int unpadded_inputs;
  // SIREN's: hidden layers compute sin(frequency * (W x + b)).
  std::optional<float> sine_frequency;
};

}  // namespace smalt::nn
