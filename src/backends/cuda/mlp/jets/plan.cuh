// Everything that one kernel over jets is specialised for, and the layouts that follow from it. The
// planner writes each field into the generated source by name, so a new field needs a line there.
#pragma once

#include "kernels/nn/mlp_jets.hpp"

namespace smalt::cuda {

// Which of an array's components are present, and their types.
struct ComponentTypes {
  int columns = 0;
  u32 codes = 0;  // Two bits each: zero if absent, and otherwise one more than the DType.

  static constexpr ComponentTypes of(const nn::Components& array) {
    ComponentTypes types{array.columns()};
    for (int c = 0; c < nn::JetForm::kMaxComponents; ++c) {
      if (array.has(c)) types.codes |= (static_cast<u32>(array.of[c].dtype) + 1) << 2 * c;
    }
    return types;
  }
  constexpr bool has(int component) const { return (codes >> 2 * component & 3) != 0; }
  constexpr DType type(int component) const {
    return static_cast<DType>((codes >> 2 * component & 3) - 1);
  }
};

// How a block's warps share a layer's results. A band is 16 units, and a group is 8 rows with all
// of their components. `across` x `down` warps each take `bands` x `groups`, and any others idle.
struct Tiling {
  int across = 0;
  int down = 0;
  int bands = 0;
  int groups = 0;
};

// Where a layer's arrays start, or how many floats they have.
struct LayerOffsets {
  int packed = 0;
  int weights = 0;
  int biases = 0;
  int sums = 0;

  constexpr void add(const LayerOffsets& sizes, int times) {
    packed += times * sizes.packed;
    weights += times * sizes.weights;
    biases += times * sizes.biases;
    sums += times * sizes.sums;
  }
};

struct JetPlan {
  static constexpr int kBand = 16;
  static constexpr int kGroupRows = 8;
  static constexpr int kSkew = 4;  // Added to a row's pitch, it spreads the rows over the banks.

  nn::MlpShape shape;
  nn::JetForm form;
  ComponentTypes input;
  ComponentTypes output;
  bool backward = false;
  nn::Loss loss = nn::Loss::external;
  ComponentTypes input_gradient;
  bool sums_gradient = false;
  // It follows a float16 pass, and runs only if a row strayed from that one's range. Forward, it
  // then replaces just the NaNs among plain values.
  bool redoes = false;

  int warps = 0;
  int groups = 0;        // In a tile.
  int kept_on_chip = 0;  // How many floats of the hidden sums; the rest go to device memory.

  // Wider layers are padded further, so that their bands can be dealt to at most 16 warps.
  static constexpr int padded(int units) {
    return round_up(units, units <= 128 ? kBand : units <= 512 ? 2 * kBand : 4 * kBand);
  }
  constexpr int last() const { return shape.hidden_layers; }
  constexpr int inputs() const { return padded(shape.inputs); }
  constexpr int out(int layer) const { return padded(shape.units(layer)); }
  // A layer's matrix has two parts, for the units below and for the inputs. Either may be empty.
  constexpr int below(int layer) const { return padded(shape.units_below(layer)); }
  constexpr int skipped(int layer) const { return shape.reads_inputs(layer) ? inputs() : 0; }
  constexpr int widest_layer() const {
    return max(out(last()), last() > 0 ? padded(shape.width) : 0);
  }
  constexpr bool splits_products() const { return shape.precision == DType::float32; }

  // Consecutive layers that are alike share one copy of the code. This is how many follow `layer`
  // in the direction of `step`, itself included.
  constexpr int run_length(int layer, int step) const {
    const auto alike = [&](int other) {
      return min(layer, other) > 0 && max(layer, other) < last() &&
             shape.units(other) == shape.units(layer) &&
             shape.units_below(other) == shape.units_below(layer) &&
             shape.reads_inputs(other) == shape.reads_inputs(layer);
    };
    int length = 1;
    while (alike(layer + length * step)) ++length;
    return length;
  }

  constexpr int tile_rows() const { return groups * kGroupRows; }
  // A line is one component of one row.
  constexpr int tile_lines() const { return tile_rows() * form.components(); }

  // The least work for each warp, and then the fewest loads.
  constexpr Tiling tiling(int units) const {
    const auto cost = [&](const Tiling& tiling) {
      const int lines = tiling.groups * form.components();
      return 64 * tiling.bands * lines + 2 * tiling.bands + lines;
    };
    Tiling best;
    const int bands = units / kBand;
    for (int across = 1; across <= min(warps, bands); ++across) {
      for (int down = 1; down * across <= warps; ++down) {
        if (bands % across != 0 || groups % down != 0) continue;
        const Tiling next{across, down, bands / across, groups / down};
        if (best.across == 0 || cost(next) < cost(best)) best = next;
      }
    }
    return best;
  }

  // A layer's packed weights are its biases, the two parts of its matrix as left operands, and in
  // a backward pass their transposes.
  constexpr int packed_matrix(int layer, bool of_inputs, bool transposed) const {
    return out(layer) *
           (1 + (transposed ? below(layer) + skipped(layer) : 0) + (of_inputs ? below(layer) : 0));
  }
  constexpr LayerOffsets sizes(int layer) const {
    return {out(layer) * (1 + (backward ? 2 : 1) * (below(layer) + skipped(layer))),
            shape.fan_out(layer) * shape.fan_in(layer), shape.fan_out(layer),
            backward && layer < last() ? out(layer) * tile_lines() : 0};
  }
  constexpr LayerOffsets totals() const {
    LayerOffsets all;
    for (int layer = 0; layer <= last(); ++layer) all.add(sizes(layer), 1);
    return all;
  }

  // Shared memory holds the tile's inputs, then two buffers for any layer's activations or deltas,
  // then the hidden sums that it keeps.
  constexpr int input_floats() const { return tile_lines() * (inputs() + kSkew); }
  constexpr int buffer_floats() const { return tile_lines() * (widest_layer() + kSkew); }
  constexpr int first_kept() const { return input_floats() + 2 * buffer_floats(); }
  constexpr int shared_bytes() const { return (first_kept() + kept_on_chip) * 4; }
};

}  // namespace smalt::cuda
