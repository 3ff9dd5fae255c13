#include "nn/mlp/settings.hpp"

#include <algorithm>
#include <cmath>

#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

constexpr int kMaxHiddenLayers = 256;
constexpr int kMaxWidth = 1 << 14;

Activation read_activation(const Config& config, const char* key, std::string_view fallback) {
  using enum Activation;
  return config.choice<Activation>(key, fallback,
                                   {{"None", none},
                                    {"ReLU", relu},
                                    {"LeakyReLU", leaky_relu},
                                    {"Exponential", exponential},
                                    {"Sigmoid", sigmoid},
                                    {"Tanh", tanh},
                                    {"Sine", sine},
                                    {"SiLU", silu},
                                    {"Softplus", softplus},
                                    {"Squareplus", squareplus},
                                    {"Linear", none}});
}

void read_one_width(const Config& config, bool swiftnet, MlpShape& shape) {
  const i64 depth = config.integer("n_hidden_layers", swiftnet ? 2 : 5, 0, kMaxHiddenLayers);
  shape.hidden_layers = static_cast<int>(depth);
  shape.width = static_cast<int>(
      config.integer("n_neurons", swiftnet ? 64 : 128, depth > 0 ? 1 : 0, kMaxWidth));
}

void read_listed_widths(const Config& config, MlpShape& shape) {
  const std::vector<i64> widths = config.integers("n_neurons", 1, kMaxWidth);
  const i64 depth = std::ssize(widths);
  if (depth > MlpShape::kMaxListed) {
    config.reject("n_neurons", concat("list at most ", MlpShape::kMaxListed,
                                      " widths, or give one number for all the hidden layers"));
  }
  if (config.integer("n_hidden_layers", depth, 0, kMaxHiddenLayers) != depth) {
    config.reject("n_neurons", concat("give a width for each hidden layer, but ",
                                      config.describe("n_hidden_layers")));
  }
  shape.hidden_layers = static_cast<int>(depth);
  if (depth == 0) return;
  const auto [narrowest, widest] = std::ranges::minmax(widths);
  shape.width = static_cast<int>(widest);
  if (narrowest < widest) std::ranges::copy(widths, shape.widths);
}

u64 read_skips(const Config& config, int hidden_layers) {
  constexpr const char* kKey = "skip_connections";
  constexpr i64 kAny = std::numeric_limits<int>::max();
  const int last = std::min(hidden_layers, MlpShape::kMaxListed);
  u64 skips = 0;
  for (const i64 layer : config.integers(kKey, -kAny, kAny)) {
    if (last == 0) config.reject(kKey, "a network without hidden layers has nothing to skip");
    if (layer < 1 || layer > last) {
      config.reject(kKey, concat("list the layers that also read the network's input, from 1 to ",
                                 last, "; layer 0 always does"));
    }
    if ((skips >> layer & 1) != 0) config.reject(kKey, concat("list layer ", layer, " once"));
    skips |= u64{1} << layer;
  }
  return skips;
}

std::optional<float> read_sine_frequency(const Config& config, Activation activation) {
  constexpr const char* kKey = "sine_frequency";
  if (!config.has(kKey)) return std::nullopt;
  const float frequency = config.real(kKey, 1);
  if (frequency < 1e-6F || frequency > 1e6F) config.reject(kKey, "give a number from 1e-6 to 1e6");
  if (activation != Activation::sine) {
    config.reject(kKey,
                  concat("it needs the Sine activation, but ", config.describe("activation")));
  }
  return frequency;
}

}  // namespace

MlpSettings::MlpSettings(const Config& config, int inputs, int outputs, DType precision)
    : shape{.inputs = round_up(inputs, MlpShape::kPadding),
            .outputs = outputs,
            .precision = precision},
      unpadded_inputs(inputs) {
  const bool swiftnet = config.choice<bool>("otype", "MLP",
                                            {{"FullyFusedMLP", false},
                                             {"MegakernelMLP", false},
                                             {"CutlassMLP", false},
                                             {"MLP", false},
                                             {"SwiftNetMLP", true}});
  config.is_list("n_neurons") ? read_listed_widths(config, shape)
                              : read_one_width(config, swiftnet, shape);
  shape.activation = read_activation(config, "activation", "ReLU");
  shape.output_activation = read_activation(config, "output_activation", "None");
  shape.biases = config.flag("use_biases", false);
  shape.skips = read_skips(config, shape.hidden_layers);
  sine_frequency = read_sine_frequency(config, shape.activation);
}

// Xavier's uniform distribution, or SIREN's for sines. Without a frequency that is tiny-cuda-nn's
// form of it, with 30 in the first layer's weights. Biases start at zero and take no draws.
void MlpSettings::initialize(Pcg32& random, std::span<float> parameters) const {
  std::ranges::fill(parameters, 0);
  for (int layer = 0; layer < shape.layers(); ++layer) {
    const auto fan_in = static_cast<float>(shape.fan_in(layer));
    const auto fan_out = static_cast<float>(shape.fan_out(layer));
    float range = std::sqrt(6 / (fan_in + fan_out));
    if (sine_frequency) {
      range = layer == 0 ? 1.F / unpadded_inputs : std::sqrt(6 / fan_in) / *sine_frequency;
    } else if (shape.activation == Activation::sine) {
      range = layer == 0 ? 30 / fan_in : std::sqrt(6 / fan_in);
    }
    const i64 end = shape.weight_offset(layer + 1);
    for (i64 i = shape.weight_offset(layer); i < end; ++i) {
      parameters[i] = random.uniform() * 2 * range - range;
    }
  }
}

}  // namespace smalt::nn
