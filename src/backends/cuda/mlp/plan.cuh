// Everything that one fused MLP kernel is specialised for. The planner and the kernel both work out
// the layout of shared memory from it, so they cannot disagree. The planner writes each field into
// the generated source by name, so a new field needs a line in its initializer_of().
#pragma once

#include "kernels/nn/mlp_float32.hpp"

namespace smalt::cuda {

// How a matrix lies in device memory.
struct MatrixFormat {
  int columns = 0;  // Zero if the matrix is absent.
  DType dtype = DType::float32;
  bool unit_stride = false;  // A row's elements are adjacent.
  bool aligned = false;      // They are, and each row is whole 16-byte words.
  bool dense = false;        // Each row follows the last, from a 16-byte boundary.

  // Whether 16-bit elements are read at least two at a time. With an odd number of columns, every
  // other row starts in the middle of a 32-bit word and must be shifted into place, which is worth
  // doing only for rows of more than 8.
  constexpr bool paired() const {
    return size_of(dtype) == 2 && (aligned || (dense && (columns % 2 == 0 || columns > 8)));
  }

  // How many adjacent columns one thread loads or stores. A fragment gives it 2. But a GEMM's
  // result does not depend on the order of K, and its columns may come in any order, so the first
  // and last weight matrices are permuted to give each thread 16 bytes.
  constexpr int run(int padded_columns) const {
    if (!aligned || columns <= 8) return 2;
    return size_of(dtype) == 2 && padded_columns % 32 == 0 ? 8 : 4;
  }
};

// The column in memory that a GEMM sees as `column`, when each lane of a quad takes `run` adjacent
// ones. The mapping permutes the bits of the index.
constexpr int memory_column(u32 column, u32 run) {
  const u32 within = column % (4 * run);
  return static_cast<int>(column - within + within % 8 / 2 * run + within / 8 * 2 + within % 2);
}

// Where the backward pass finds the slopes (derivatives) of the activation function that made a
// layer's input.
enum class Slopes : u8 {
  unused,
  in_inputs,  // ReLU: the signs of the input tile, which the weight gradient needs anyway.
  in_bits,    // ReLU: one bit each, in registers.
  in_tile,    // Any other function: a 16-bit tile of their own.
};

struct MlpPlan {
  static constexpr int kRows = 64;
  static constexpr int kSignColumns = 16;  // A relayed tile this wide holds 256 columns' signs.

  nn::MlpShape shape;
  MatrixFormat input;
  bool maps_input = false;
  MatrixFormat output;  // The target's, in a backward pass.
  bool backward = false;
  nn::Loss loss = nn::Loss::external;
  MatrixFormat input_gradient;
  // In float16, whether each row's deltas have a scale of their own, as input gradients need.
  bool scales_rows = false;

  // A model too large for one launch is split into several, which relay values through device
  // memory. This one runs layers `bottom` to `top`. A forward launch that stops short of the last
  // layer relays the activations that come out of `top`.
  int bottom = 0;
  int top = shape.hidden_layers;
  bool receives = false;  // The top layer's deltas come from a relay, not from the loss.
  int sent = -1;          // The layer whose deltas it relays, if any.
  // It sums the gradients of layers first_summed to end_summed - 1.
  int first_summed = 0;
  int end_summed = 0;
  bool sums_loss = false;
  // Even one layer's gradient exceeds the registers, so each block sums that of 64 units.
  bool divided = false;
  int warpgroups = 1;
  // It takes the last rows first. Launches alternate, so that each starts on the rows that the one
  // before left in the L2 cache.
  bool reversed = false;
  bool sends_signs = false;  // Of the activations, for a launch that needs_only_signs().

  constexpr int last() const { return shape.hidden_layers; }
  constexpr int in(int layer) const { return shape.padded_in(layer); }
  constexpr int out(int layer) const { return shape.padded_out(layer); }
  constexpr int in_run(int layer) const { return layer == 0 ? input.run(in(0)) : 2; }
  constexpr int out_run(int layer) const { return layer == last() ? output.run(out(layer)) : 2; }

  // The three GEMMs that a launch may run for a layer. First, the gradient of its weights.
  constexpr bool sums_gradient(int layer) const {
    return first_summed <= layer && layer < end_summed;
  }
  // The gradient with respect to its input.
  constexpr bool propagates(int layer) const {
    return backward && bottom <= layer && layer <= top &&
           (input_gradient.columns > 0 || (sent >= 0 && layer > sent) ||
            (first_summed < end_summed && layer > first_summed));
  }
  // Its outputs.
  constexpr bool runs_forward(int layer) const {
    return bottom <= layer && layer <= top - int{receives};
  }

  // Whether the block keeps the layer's weights in shared memory.
  constexpr bool has_weights(int layer) const { return runs_forward(layer) || propagates(layer); }
  // Whether a block can itself redo its stray rows in float32; see range.hpp. In a split backward
  // pass it has only a part of their work, and another launch redoes them all.
  constexpr bool redoes_strays() const {
    return shape.precision == DType::float16 && top == last() &&
           (!backward || (bottom == 0 && !receives && sent < 0));
  }
  constexpr bool reports_strays() const {
    return shape.precision == DType::float16 && backward && !redoes_strays();
  }
  constexpr nn::TinyInputs tiny_inputs() const {
    return nn::tiny_inputs(shape, input.columns, input.dtype, maps_input);
  }
  constexpr bool measures_inputs() const {
    return sums_gradient(0) && tiny_inputs() == nn::TinyInputs::together;
  }
  // How many blocks share each tile of rows.
  constexpr int parts() const { return divided ? ceil_div(out(top), kRows) : 1; }
  // How many of a layer's deltas one block needs.
  constexpr int units(int layer) const { return divided && layer == top ? kRows : out(layer); }

  constexpr Slopes slopes(int layer) const {
    if (layer == 0 || !propagates(layer) || shape.activation == nn::Activation::none) {
      return Slopes::unused;
    }
    if (shape.activation != nn::Activation::relu) return Slopes::in_tile;
    return sums_gradient(layer) ? Slopes::in_inputs : Slopes::in_bits;
  }

  // Whether the launch merely takes deltas back through one layer and the ReLU below it, for which
  // the signs of that layer's inputs are enough.
  constexpr bool needs_only_signs() const {
    return receives && bottom == top && slopes(bottom) == Slopes::in_bits;
  }

  // An accumulator has 64 rows, so a weight gradient is held as (outputs x inputs) or as its
  // transpose, whichever needs less padding. It takes accumulator_blocks() accumulators, each of
  // accumulator_columns() columns.
  constexpr bool gradient_transposed(int layer) const {
    return !divided &&
           ceil_div(in(layer), kRows) * out(layer) < ceil_div(out(layer), kRows) * in(layer);
  }
  constexpr int accumulator_blocks(int layer) const {
    return ceil_div(gradient_transposed(layer) ? in(layer) : units(layer), kRows);
  }
  constexpr int accumulator_columns(int layer) const {
    return gradient_transposed(layer) ? out(layer) : in(layer);
  }
  // A bias's gradient is a GEMM of the deltas with a tile of ones, of the narrowest width, 16.
  constexpr int bias_blocks(int layer) const {
    return shape.biases ? ceil_div(units(layer), kRows) : 0;
  }
  // What each thread spends on gradients, for the whole launch.
  constexpr int accumulator_registers() const {
    int registers = 0;
    for (int layer = first_summed; layer < end_summed; ++layer) {
      registers +=
          accumulator_blocks(layer) * accumulator_columns(layer) / 2 + bias_blocks(layer) * 8;
    }
    return registers;
  }

  // The layout of shared memory. The functions give offsets in bytes.
  //
  //   for each warpgroup:  input_tile(0), slope_tile(0), input_tile(1), ..., two delta_tile()s
  //   for the block:       ones(), weights(last()), weights(0), weights(1), ..., biases(0), ...
  //
  // Tiles that the launch does not need take no room, and their offsets count from the start of the
  // warpgroup's part.
  static constexpr int tile_bytes(int columns) { return kRows * columns * 2; }
  constexpr int input_tile(int layer) const {
    int offset = 0;
    for (int earlier = 0; earlier < layer; ++earlier) {
      offset +=
          (sums_gradient(earlier) + (slopes(earlier) == Slopes::in_tile)) * tile_bytes(in(earlier));
    }
    return offset;
  }
  constexpr int slope_tile(int layer) const {
    return input_tile(layer) + sums_gradient(layer) * tile_bytes(in(layer));
  }
  // Even and odd layers each have a delta tile, so that one can be filled while a weight gradient's
  // GEMM still reads the other.
  constexpr int delta_bytes(int parity) const {
    int bytes = 0;
    for (int layer = first_summed; layer < end_summed; ++layer) {
      if (layer % 2 == parity) bytes = max(bytes, tile_bytes(units(layer)));
    }
    return bytes;
  }
  constexpr int delta_tile(int layer) const {
    return input_tile(shape.layers()) + layer % 2 * delta_bytes(0);
  }
  constexpr int warpgroup_bytes() const { return delta_tile(1) + delta_bytes(1); }

  // A last layer of up to 8 outputs stores one row of core matrices. Its descriptor has a stride of
  // zero, so that row also stands in for the padding to 16.
  constexpr int stored_rows(int layer) const {
    return layer == last() && shape.outputs <= 8 ? 8 : out(layer);
  }
  constexpr int weight_bytes(int layer) const {
    return has_weights(layer) ? stored_rows(layer) * in(layer) * 2 : 0;
  }
  // compute-sanitizer ignores a stride of zero, and checks the whole extent that the operand would
  // have without it. So the ones and the last layer come first, where that extent is in bounds.
  constexpr int ones() const { return warpgroups * warpgroup_bytes(); }
  constexpr int weights(int layer) const {
    int offset = ones() + (shape.biases ? 128 : 0);
    if (layer == last()) return offset;
    offset += weight_bytes(last());
    for (int earlier = 0; earlier < min(layer, last()); ++earlier) offset += weight_bytes(earlier);
    return offset;
  }
  constexpr int biases(int layer) const {
    int offset = weights(shape.layers());
    for (int earlier = 0; earlier < layer; ++earlier) offset += out(earlier) * 4;
    return offset;
  }

  constexpr int shared_bytes() const {
    constexpr int kWorthRedoing = 12 << 10;
    const int used =
        max(max(shape.biases ? biases(last()) + out(last()) * 4 : biases(0),
                weights(last()) + has_weights(last()) * out(last()) * in(last()) * 2),
            redoes_strays() ? max(nn::Float32Mlp::row_bytes(shape, backward), kWorthRedoing) : 0);
    if (first_summed == end_summed) return used;
    // A tile narrower than 64 columns is still read as 64, whatever lies beyond it. And when the
    // launch ends, the warpgroups add up their accumulators in this same memory.
    return max(max(used, ones() + tile_bytes(kRows)),
               (warpgroups - 1) * accumulator_registers() * 128 * 4);
  }
};

// The powers of two that a tile's float16 deltas carry; see scale.cuh.
struct RelayedScales {
  float tile;
  u32 rows[MlpPlan::kRows / 2];
};

// What one launch hands to a later one in device memory: 16-bit tiles of 64 rows; for float16
// deltas, their scales; and for activations, perhaps their signs.
struct Relay {
  void* tiles = nullptr;
  RelayedScales* scales = nullptr;
  void* signs = nullptr;
};

struct MlpArguments {
  nn::MlpPass pass;
  Relay activations;  // The bottom layer's input.
  Relay received;
  Relay sent;
  // A word for each block, to say that a later launch must redo its rows. Without it, a block that
  // can redoes them itself.
  u32* strayed = nullptr;
};

}  // namespace smalt::cuda
