// The arrays and arguments of the kernels for wide MLPs; docs/internals/wide-mlp.md explains.
#pragma once

#include "kernels/nn/mlp_jets.hpp"

namespace smalt::cuda {

inline constexpr int kWideThreads = 256;  // Two warpgroups.
inline constexpr int kWideRows = 128;     // That a block takes at once. Arrays are padded to it.
inline constexpr int kWideColumns = 64;   // And to this.
inline constexpr int kMostComponents = nn::JetForm::kMaxComponents;
inline constexpr int kMostSweeps = 2 * kMostComponents;

// A float32 operand is the sum of three in bfloat16, its limbs.
constexpr int limbs_of(DType precision) { return precision == DType::float32 ? 3 : 1; }
constexpr int operand_bytes(DType precision) { return 2 * limbs_of(precision); }

// Operands in device memory, as tiles of 64 rows. In a tile, each block of 8 columns has its core
// matrices for one limb after another. A range of columns is then one run of bytes, which a bulk
// copy brings to shared memory ready to be an operand either way round.
struct TiledArray {
  u8* data = nullptr;
  int columns = 0;

  template <DType Precision>
  SMALT_INLINE u8* at(i64 tile, int column) const {
    return data + (tile * columns + column) * (64 * operand_bytes(Precision));
  }
};

// How a float16 pass's kernels keep track of its range; see nn/range.hpp. All but the first are the
// bits of floats that are not negative, which order as integers do.
struct RangeReport {
  u32 strayed;
  u32 largest_input;  // Only under TinyInputs::together.
  u32 largest_scale;  // Of the rows' terms in the weights' gradient.
  u32 largest_sums[kMostSweeps];
};

// A launch that redoes a float16 pass returns at once, unless that pass has strayed.
struct Redo {
  const RangeReport* of = nullptr;

  SMALT_INLINE bool is_needless() const { return of != nullptr && of->strayed == 0; }
};

// What the chain rule adds to a sweep from earlier ones. Each term is `times` the activation's
// derivative of that order, times the hidden sums of as many sweeps.
struct CrossTerms {
  static constexpr int kMost = 12;

  struct Term {
    u8 order;
    u8 times;
    u8 sweeps[3];
  };

  int count = 0;
  Term terms[kMost] = {};
  const u8* sums[kMostSweeps] = {};
  const float* row_scales[kMostSweeps] = {};
};

enum class Epilogue : u8 {
  activate,      // Makes the next layer's inputs, and keeps the activation's derivatives.
  apply_slopes,  // Makes the next layer's tangents, or the deltas of the layer below.
  mix,           // The same with CrossTerms, and it may keep its sums for later sweeps' terms.
  store,         // Activates and scales, into a matrix.
};

// What the code of a run of consecutive steps is specialised for.
struct ChainRun {
  int held = 0;     // How many columns of the left operand the step before leaves in registers.
  int columns = 0;  // In a tile of the result.
  Epilogue epilogue = Epilogue::activate;
  nn::Activation activation = nn::Activation::none;
  bool biases = false;
  int derivatives = 0;  // How many Epilogue::activate keeps. A ReLU's signs do not count.
  DType stored = DType::float32;
};

// One GEMM. Its left operand is the columns that are held, then those of each streamed array.
struct ChainStep {
  int held = 0;
  int columns = 0;
  TiledArray streamed[2];
  const u8* weights = nullptr;  // From PackWideWeights, as are the biases.
  const float* biases = nullptr;
  TiledArray result;  // Optional.
  i64 kept = 0;       // Where this layer starts in every array of derivatives or of hidden sums.
  bool ends_run = true;

  constexpr int streamed_columns() const { return streamed[0].columns + streamed[1].columns; }
};

struct ChainArguments {
  static constexpr int kMostSteps = 16;

  Redo redo;
  ChainStep steps[kMostSteps];
  int count = 0;
  int column_tiles = 1;  // More than one only in a chain of one step.
  int tasks = 0;         // Each is one of those, of kWideRows rows.
  RangeReport* report = nullptr;
  u8* derivatives[3] = {};            // From the first on. For a ReLU they are signs, if present.
  const float* row_scales = nullptr;  // In float16, a row's values are those stored times this.

  // For Epilogue::mix.
  CrossTerms cross;
  int sweep = 0;
  u8* sums = nullptr;  // Optional.

  // For Epilogue::store.
  Matrix output;
  float factor = 1;
  bool accumulate = false;
};

// The right operand of one step: `units` results, which sum over up to two adjacent parts of the
// source's columns. Each part is padded as a TiledArray is.
struct WeightsToPack {
  i64 source = 0;   // Among the parameters.
  i64 biases = -1;  // The same, if it has any.
  i64 packed = 0;   // The byte at which the biases start, padded, and then the matrix.
  int unit_stride = 0;
  int column_stride = 0;
  int units = 0;
  int padded_units = 0;
  int tile = 0;
  int columns[2] = {};
  int padded_columns[2] = {};

  constexpr i64 packed_matrix() const { return packed + padded_units * i64{sizeof(float)}; }
  constexpr int depth() const { return padded_columns[0] + padded_columns[1]; }
};

// This is a pass's first launch, so it also starts the report, from an earlier one if given.
struct PackWeightsArguments {
  static constexpr int kMostMatrices = 48;

  Redo redo;
  const float* parameters = nullptr;
  u8* packed = nullptr;
  RangeReport* report = nullptr;
  const RangeReport* earlier = nullptr;
  int count = 0;
  WeightsToPack matrices[kMostMatrices];
};

struct PackInputsArguments {
  Redo redo;
  Matrix input;
  nn::InputMap map;
  int padded = 0;  // Columns up to this are ones, and the rest zeros.
  nn::TinyInputs tiny = nn::TinyInputs::ignored;
  TiledArray result;
  RangeReport* report = nullptr;
};

// What any other sweep starts from: the inputs' tangents, or the last layer's deltas.
struct PackSeedsArguments {
  Redo redo;
  Matrix target;  // Zeros if absent.
  Matrix sums;    // The last layer's. They do not matter to an external loss without an activation.
  nn::Loss loss = nn::Loss::external;
  nn::Activation activation = nn::Activation::none;
  float factor = 1;
  TiledArray result;
  float* losses = nullptr;  // Optional. One for each block.

  // For float16.
  float* row_scales = nullptr;
  float size = 1;  // A power of two, to which each row's largest is brought.
  CrossTerms cross;
  RangeReport* report = nullptr;
  bool reports_scale = false;
};

// In the weights' gradient of a float16 pass over jets, a row of one component has the product of
// two sweeps' scales.
struct MultiplyScalesArguments {
  const float* of_deltas[kMostComponents] = {};
  const float* of_inputs[kMostComponents] = {};  // The values have none.
  int components = 0;
  int rows = 0;
  float* products = nullptr;
  RangeReport* report = nullptr;
};

// One part of a layer's matrix.
struct GradientPart {
  // Where its operands start among a sweep's, in columns, and their padded widths.
  int first_delta = 0;
  int deltas = 0;
  int first_input = 0;
  int inputs = 0;

  i64 weights = 0;  // Among the parameters.
  i64 biases = -1;  // The same, if this part sums them.
  int units = 0;
  int columns = 0;
  int pitch = 0;
  int tiles = 0;
};

// In 16 bits a stage has 64 rows of the deltas and of the inputs. Limbs need more room, so there
// the deltas come first, in stages of their own.
constexpr int gradient_stage_bytes(DType precision, int columns) {
  return ((precision == DType::float32 ? 0 : kWideRows) + columns) * 64 * operand_bytes(precision);
}

// Partial sum p covers an equal share of the rows, in every component.
struct WeightGradientArguments {
  static constexpr int kMostParts = 48;

  Redo redo;
  u8* deltas[kMostComponents] = {};  // Each sweep's operands.
  u8* inputs[kMostComponents] = {};
  int components = 0;
  int row_tiles = 0;                  // Of 64.
  const float* row_scales = nullptr;  // One component after another.
  RangeReport* report = nullptr;

  float* partial_sums = nullptr;
  int partials = 0;
  i64 partial_stride = 0;
  i64 loss = -1;  // Where in each to put its share of `losses`, if at all.
  View<const float> losses;

  int tiles = 0;  // Of all the parts.
  GradientPart parts[kMostParts];
};

}  // namespace smalt::cuda
