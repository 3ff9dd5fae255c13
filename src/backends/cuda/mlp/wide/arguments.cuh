// The arrays and arguments of the kernels for wide 16-bit MLPs; docs/internals/wide-mlp.md
// explains.
#pragma once

#include "kernels/nn/mlp.hpp"

namespace smalt::cuda {

inline constexpr int kWideThreads = 256;  // Two warpgroups.
inline constexpr int kWideRows = 128;     // That a block takes at once. Arrays are padded to it.
inline constexpr int kChunk = 64;         // Of the summed dimension, in one stage of the pipeline.
inline constexpr int kChunkBytes = 64 * kChunk * 2;  // Of 64 rows.

// A stage has a chunk of 128 rows of the left operand, and one of `columns` columns of the right.
constexpr int wide_stage_bytes(int columns) { return (kWideRows + columns) * kChunk * 2; }

// 16-bit values in device memory, as RowTiles of 64 rows. A chunk of columns is then one run of
// bytes, which a bulk copy brings to shared memory ready to be an operand either way round.
struct TiledArray {
  u8* data = nullptr;
  int columns = 0;  // A multiple of kChunk.

  SMALT_INLINE u8* at(i64 tile, int column) const {
    return data + (tile * columns + column) * (64 * 2);
  }
};

// How a float16 pass's kernels keep track of its range; see nn/range.hpp. It starts as zeros. The
// last two are the bits of floats that are not negative, which order as integers do.
struct RangeReport {
  u32 strayed;
  u32 largest_input;  // Only under TinyInputs::together.
  u32 largest_scale;  // Of the rows' deltas.
};

enum class Epilogue : u8 {
  activate,  // Makes the next layer's inputs, and keeps their slopes if it has a place for them.
  apply_slopes,  // Makes the deltas of the layer below.
  store,         // Activates and scales, into the caller's matrix.
};

// What the code of a run of consecutive steps is specialised for.
struct ChainRun {
  int held = 0;     // How many columns of the left operand the step before leaves in registers.
  int columns = 0;  // In a tile of the result.
  Epilogue epilogue = Epilogue::activate;
  nn::Activation activation = nn::Activation::none;
  bool biases = false;
  DType stored = DType::float32;
};

// One GEMM. Its left operand is the columns that are held, then those of each streamed array.
struct ChainStep {
  int held = 0;
  int columns = 0;
  TiledArray streamed[2];
  const u8* weights = nullptr;  // From PackWideWeights, as are the biases.
  const float* biases = nullptr;
  TiledArray result;     // Optional.
  u8* slopes = nullptr;  // In the threads' order. For a ReLU they are signs.
  bool ends_run = true;

  constexpr int streamed_chunks() const {
    return (streamed[0].columns + streamed[1].columns) / kChunk;
  }
  constexpr int chunks() const { return held / kChunk + streamed_chunks(); }
};

struct ChainArguments {
  static constexpr int kMostSteps = 16;

  ChainStep steps[kMostSteps];
  int count = 0;
  int column_tiles = 1;  // More than one only in a chain of one step.
  int tasks = 0;         // Each is one of those, of kWideRows rows.
  RangeReport* report = nullptr;

  // For Epilogue::store.
  Matrix output;
  float factor = 1;
  const float* row_scales = nullptr;  // Optional.
  bool accumulate = false;
};

// The right operand of one step: `units` results, which sum over up to two adjacent parts of the
// source's columns. Each part is padded to whole chunks.
struct WeightsToPack {
  const float* source = nullptr;
  const float* biases = nullptr;  // Optional.
  u8* packed = nullptr;           // The biases, padded, then the matrix.
  int unit_stride = 0;
  int column_stride = 0;
  int units = 0;
  int padded_units = 0;
  int tile = 0;
  int columns[2] = {};
  int padded_columns[2] = {};

  constexpr i64 bias_bytes() const { return padded_units * i64{sizeof(float)}; }
  constexpr i64 bytes() const {
    return bias_bytes() + i64{padded_units} * (padded_columns[0] + padded_columns[1]) * 2;
  }
};

struct PackWeightsArguments {
  static constexpr int kMostMatrices = 24;

  WeightsToPack matrices[kMostMatrices];
  int count = 0;
  RangeReport* report = nullptr;  // Is cleared.
};

struct PackInputsArguments {
  Matrix input;
  nn::InputMap map;
  int padded = 0;  // Columns up to this are ones, and the rest zeros.
  nn::TinyInputs tiny = nn::TinyInputs::ignored;
  TiledArray result;
  RangeReport* report = nullptr;
};

struct PackDeltasArguments {
  Matrix sums;           // The last layer's, in float32. They are overwritten.
  bool has_sums = true;  // They do not matter to an external loss without an activation.
  Matrix target;
  nn::Loss loss = nn::Loss::external;
  nn::Activation activation = nn::Activation::none;
  TiledArray result;
  float* row_scales = nullptr;  // In float16, a row's deltas are those stored times its scale.
  float* losses = nullptr;      // One for each block.
  RangeReport* report = nullptr;
};

// The gradient of one part of a layer's matrix. Partial sum p covers an equal share of the rows.
struct WeightGradientArguments {
  TiledArray deltas;
  TiledArray inputs;
  int row_tiles = 0;  // Of 64.
  const float* row_scales = nullptr;
  RangeReport* report = nullptr;

  int partials = 0;
  i64 partial_stride = 0;
  Matrix gradient;  // In the first partial sum, as are these two, which are optional.
  float* biases = nullptr;
  float* loss = nullptr;  // Receives a share of `losses`.
  View<const float> losses;
};

}  // namespace smalt::cuda
