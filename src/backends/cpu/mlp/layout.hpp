// Where the CPU's fused MLP keeps each array, and in which format. docs/internals/cpu.md explains.
#pragma once

#include <span>
#include <vector>

#include "backends/cpu/linalg/operand.hpp"
#include "backends/cpu/mlp/activations.hpp"

namespace smalt::cpu {

// A layer of so few units is not padded, and its products are left to plain vectors.
inline constexpr int kThinUnits = 4;

constexpr int padded_height(int units) {
  return units <= kThinUnits ? units : round_up(units, kStripWidth);
}

enum Direction : u8 { kForward, kReverse };

// The columns of a layer's matrix that read one block: the layer below, or the network's inputs.
struct Link {
  int layer;
  bool from_inputs;
  int outputs;
  int inputs;
  i64 first;  // Among the parameters, as is the pitch.
  int pitch;
  GemmFormat format;
  i64 packed[2];
  i64 gradient;  // In the scratchpad.

  bool is_thin() const { return min(outputs, inputs) <= kThinUnits; }
  int rows(Direction way) const { return way == kForward ? outputs : inputs; }
  int depth(Direction way) const { return way == kForward ? inputs : outputs; }

  Matrix in(const float* parameters) const {
    return {const_cast<float*>(parameters) + first, outputs, inputs, pitch};
  }
  i64 packed_pitch(Direction way) const { return skewed_pitch(format.words(depth(way))); }
  i64 plane_size(Direction way) const {
    return round_up(rows(way), kStripWidth) * packed_pitch(way);
  }
  GemmOperand left_operand(float* weights, Direction way) const {
    return {Strips::row_major(weights + packed[way], packed_pitch(way)), plane_size(way)};
  }
};

// All that decides a layout.
struct MlpTask {
  nn::MlpShape shape;
  nn::JetForm form;
  int columns;  // Of the input. The ones that pad it to shape.inputs act as a bias.
  bool backward;
  MatrixUnit unit;
};

// Offsets count floats.
class MlpLayout {
 public:
  struct Layer {
    int units;
    nn::Activation activation;
    std::span<const Link> links;
    bool is_biased;
    i64 on_tape;  // Within a strip of rows.
    i64 biases;   // Among the packed weights. The rest are in the scratchpad.
    i64 bias_gradient;
    i64 sums;         // The activation's derivatives lie before them, the first one last.
    i64 activations;  // The same place, unless the backward pass needs both.
  };

  std::vector<Layer> layers;
  std::vector<Link> links;
  MatrixUnit unit = MatrixUnit::vectors;  // The best that any link uses.
  int block_rows;
  i64 packed_size = 0;
  i64 tape_stride = 0;  // From a strip of rows to the next, in a plane.

  i64 inputs;
  i64 input_gradient;
  i64 deltas[2];
  i64 staging[2];
  i64 gradients;  // Those of all links and biases, up to scratch_size.
  i64 scratch_size = 0;

  explicit MlpLayout(const MlpTask& task) : task_(task) {
    int tallest = padded_height(task.columns);
    for (int i = 0; i < task.shape.layers(); ++i) {
      tallest = max(tallest, padded_height(task.shape.units(i)));
    }
    block_rows = round_up(ceil_div(lines_for(tallest), task.form.components()), kStripWidth);
    lines_ = i64{block_rows} * task.form.components();
    add_layers();
    place_blocks(tallest);
    if (task.backward) place_gradients();
  }
  MlpLayout(const MlpLayout&) = delete;
  MlpLayout& operator=(const MlpLayout&) = delete;

  // How many derivatives of each activation the pass needs.
  int derivatives() const { return task_.form.order() + int{task_.backward}; }

 private:
  // A block should fill the first cache. Wide layers' weights come from further away, and must
  // serve more lines each time.
  static int lines_for(int height) { return height >= 256 ? 128 : clamp(4096 / height, 64, 512); }

  static i64 take(i64& used, i64 floats) {
    return std::exchange(used, used + round_up(floats, kStripWidth));
  }

  // Splitting pays only if each value is then used often enough.
  GemmFormat format_of(const Link& link) const {
    const GemmFormat best = GemmFormat::of(task_.unit, task_.shape.precision);
    const bool is_worth_it = !best.is_split() || min(link.outputs, link.inputs) >= 128;
    return is_worth_it && !link.is_thin() ? best : GemmFormat{};
  }

  void add_link(int layer, bool from_inputs) {
    const nn::MlpShape& shape = task_.shape;
    Link link{.layer = layer,
              .from_inputs = from_inputs,
              .outputs = shape.units(layer),
              .inputs = from_inputs ? task_.columns : shape.units_below(layer),
              .first = weights_before_ + (from_inputs ? shape.units_below(layer) : 0),
              .pitch = shape.fan_in(layer)};
    link.format = format_of(link);
    unit = std::max(unit, link.format.unit);
    for (const Direction way : {kForward, kReverse}) {
      const bool is_used = way == kForward || task_.backward;
      link.packed[way] = take(packed_size, is_used ? link.plane_size(way) * link.format.planes : 0);
    }
    links.push_back(link);
  }

  void add_layers() {
    const nn::MlpShape& shape = task_.shape;
    links.reserve(2 * shape.layers());  // So that the spans stay valid.
    layers.reserve(shape.layers());
    for (int i = 0; i < shape.layers(); ++i) {
      const std::size_t first = links.size();
      if (i > 0) add_link(i, false);
      if (shape.reads_inputs(i)) add_link(i, true);
      layers.push_back(
          {.units = shape.units(i),
           .activation = shape.activation_of(i),
           .links = std::span(links).subspan(first),
           .is_biased = shape.biases || (shape.reads_inputs(i) && task_.columns < shape.inputs),
           .on_tape = take(tape_stride, padded_height(shape.units(i)) * kStripWidth),
           .biases = take(packed_size, padded_height(shape.units(i)))});
      weights_before_ += i64{shape.fan_out(i)} * shape.fan_in(i);
    }
  }

  // Going only forward, layers take turns with two places. One that packs its operand may stay in
  // that operand's, which keeps both in the first cache.
  void place_blocks(int tallest) {
    const bool has_jets = task_.form.order() > 0;
    const int kept = derivatives() <= 1 ? derivatives() : kMostDerivatives;
    const auto take_sums = [&](i64 height) {
      take(scratch_size, kept * height * block_rows);
      return take(scratch_size, height * lines_);
    };
    inputs = take_sums(task_.backward ? padded_height(task_.columns) : tallest);
    i64 latest = inputs;
    const i64 places[] = {take_sums(task_.backward ? 0 : tallest),
                          take_sums(task_.backward ? 0 : tallest)};
    for (Layer& layer : layers) {
      if (!task_.backward) {
        const bool may_stay =
            layer.links.front().format.has_pairs() && (latest != inputs || task_.shape.skips == 0);
        if (!may_stay) latest = places[latest == places[0] ? 1 : 0];
        layer.activations = layer.sums = latest;
        continue;
      }
      const i64 height = padded_height(layer.units);
      layer.activations = layer.sums = take_sums(height);
      if (has_jets && layer.activation != nn::Activation::none) {
        layer.activations = take(scratch_size, height * lines_);
      }
    }
    // Three planes of pairs are half as large again as floats, before any padding.
    for (i64& each : staging) {
      each = take(scratch_size, round_up(tallest, 32) * round_up(lines_, 32) * 3 / 2);
    }
    if (!task_.backward) return;
    for (i64& each : deltas) each = take(scratch_size, tallest * lines_);
    input_gradient = take(scratch_size, padded_height(task_.columns) * lines_);
  }

  // The gradients of biases and of thin links are summed in each lane of a vector.
  void place_gradients() {
    gradients = scratch_size;
    for (Link& link : links) {
      link.gradient =
          take(scratch_size, i64{padded_height(link.outputs)} * padded_height(link.inputs) *
                                 (link.is_thin() ? kLanes<float> : 1));
    }
    for (Layer& layer : layers) {
      layer.bias_gradient = take(scratch_size, layer.is_biased ? layer.units * kLanes<float> : 0);
    }
  }

  const MlpTask& task_;
  i64 lines_;
  i64 weights_before_ = 0;
};

}  // namespace smalt::cpu
