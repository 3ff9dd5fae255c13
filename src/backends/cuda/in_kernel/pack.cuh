// An MLP's weights in the order in which a warp's lanes give them to mma.sync.
//
// Each layer is its biases, if it has any, and then tiles of 16 units x 16 inputs, a row of tiles
// at a time. In a tile each lane has four adjacent pairs. With g = lane / 4 and t = lane % 4, pair
// p is of unit 8 (p / 2) + g, and of inputs 8 (p % 2) + 2t and the next. Every size is padded with
// zeros to a multiple of 16.
#pragma once

#include "kernels/nn/mlp.hpp"

namespace smalt::cuda {

struct PackedLayer {
  int units;
  int below;   // Its inputs from the layer below.
  int inputs;  // Those that follow, from the encoding.
  int bias_bytes;
  int tile_bytes;

  constexpr PackedLayer(const nn::MlpShape& shape, int layer)
      : units(shape.padded_out(layer)),
        below(round_up(shape.units_below(layer), 16)),
        inputs(shape.reads_inputs(layer) ? shape.inputs : 0),
        bias_bytes(shape.biases ? 4 * units : 0),
        tile_bytes(256 * size_of(shape.precision)) {}

  constexpr int steps() const { return (below + inputs) / 16; }
  constexpr int tiles() const { return units / 16 * steps(); }
  constexpr int bytes() const { return bias_bytes + tiles() * tile_bytes; }

  static constexpr int offset(const nn::MlpShape& shape, int layer) {
    int bytes = 0;
    for (int earlier = 0; earlier < layer; ++earlier) bytes += PackedLayer(shape, earlier).bytes();
    return bytes;
  }
};

// Launched with as many groups for each layer. A weight that float16 cannot hold becomes NaN.
struct PackForWarps {
  static constexpr const char* kHeader = "backends/cuda/in_kernel/pack.cuh";
  static constexpr const char* kVariant = "mma.sync";

  nn::MlpShape shape;
  float frequency;
  View<const float> parameters;
  View<u8> packed;

  void operator()(Group& group) const {
    const int layers = shape.layers();
    const int layer = static_cast<int>(group.index()) % layers;
    const Group part = group.as_part(static_cast<int>(group.index()) / layers,
                                     static_cast<int>(group.count()) / layers);
    const PackedLayer format(shape, layer);
    const float factor = layer < shape.hidden_layers ? frequency : 1;
    const int units = shape.units(layer);
    const int units_below = shape.units_below(layer);
    u8* const first = packed.data() + PackedLayer::offset(shape, layer);

    const i64 first_weight = shape.weight_offset(layer);
    const Matrix tiles{first + format.bias_bytes, 1, 256 * format.tiles(), 0, 1, shape.precision};
    for (const i64 item : part.items(tiles.columns)) {
      const int i = static_cast<int>(item);
      const int unit = i / 256 / format.steps() * 16 + i / 4 % 2 * 8 + i / 32 % 8;
      const int input = i / 256 % format.steps() * 16 + i / 2 % 2 * 8 + i / 8 % 4 * 2 + i % 2;
      const bool exists = unit < units && (input < units_below || input >= format.below);
      const int column = input < format.below ? input : input - format.below + units_below;
      const float weight =
          exists ? factor * parameters[first_weight + unit * shape.fan_in(layer) + column] : 0;
      tiles.store(0, i, nn::finite_or_nan(round_to(shape.precision, weight)));
    }
    for (const i64 unit : part.items(format.bias_bytes / 4)) {
      reinterpret_cast<float*>(first)[unit] =
          unit < units ? factor * parameters[shape.bias_offset(layer) + unit] : 0;
    }
  }
};

}  // namespace smalt::cuda
