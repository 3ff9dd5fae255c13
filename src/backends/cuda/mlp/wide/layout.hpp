// Where a wide MLP's packed weights lie, and the arrays of its sweeps.
#pragma once

#include <array>
#include <vector>

#include "backends/cuda/mlp/wide/kernels.hpp"

namespace smalt::cuda {

// Hands out the parts of one block of memory. Without a block, it measures how large one must be.
class BlockParts {
 public:
  BlockParts() = default;
  explicit BlockParts(u8* block) : start_(reinterpret_cast<std::uintptr_t>(block)) {}

  template <class T = u8>
  T* take(i64 count) {
    const std::uintptr_t own = start_ + used_;
    used_ += round_up(count * i64{sizeof(T)}, kAlignment);
    return reinterpret_cast<T*>(own);
  }
  i64 used() const { return used_; }

 private:
  static constexpr i64 kAlignment = 256;

  std::uintptr_t start_ = kAlignment;  // Not zero, since a null array is an absent one.
  i64 used_ = 0;
};

// A sweep takes one component through every layer, forward or backward. These are its arrays.
struct Sweep {
  u8* operands = nullptr;  // Each hidden layer's, then the seeds. Absent if nothing will read them.
  TiledArray seeds;
  u8* sums = nullptr;  // The hidden layers', for later sweeps' cross terms.
  float* row_scales = nullptr;
  float* last_sums = nullptr;  // Forward, for the output activation or the loss.
  float* losses = nullptr;     // Backward.
  bool done = false;           // By an earlier call, which left it on the tape.
};

// A sweep's number does not depend on how many directions a pass has; see jet_pass_of().
constexpr int forward_sweep(int component) { return component; }
constexpr int backward_sweep(nn::JetForm form, int component) {
  return kMostComponents + form.components() - 1 - component;
}

// All that a tape can hold.
struct SweepArrays {
  RangeReport* report = nullptr;
  u8* weights = nullptr;
  std::array<u8*, 3> derivatives{};
  std::array<Sweep, kMostSweeps> sweeps;
};

class WideLayout {
 public:
  static constexpr int kTapedDerivatives = 2;  // Enough for a loss on the inputs' gradient.

  struct Layer {
    WeightsToPack forward;
    WeightsToPack to_below;  // These two are transposed, and may have no units.
    WeightsToPack to_inputs;
    int first_column = 0;  // Of its results among a sweep's operands.
    int columns = 0;
    i64 first_kept = 0;  // In bytes for each row.
  };
  struct SweepNeeds {
    bool backward = false;
    bool operands = false;
    bool sums = false;
    bool last_sums = false;
  };

  WideLayout(const nn::MlpShape& shape, const WideKernels& kernels);

  const Layer& layer(int index) const { return layers_[index]; }
  // Whether the activation has a second derivative. If not, there are no cross terms.
  bool is_curved() const { return curved_; }
  // Whether every result can stay in registers until the next GEMM.
  bool is_one_chain() const { return one_chain_; }
  int gradient_columns() const { return gradient_columns_; }
  const std::vector<GradientPart>& gradient_parts() const { return parts_; }
  int gradient_tiles() const { return gradient_tiles_; }
  // About the most that a backward pass takes.
  i64 row_bytes(int components) const;

  // `rows` is padded, here and below.
  u8* take_weights(BlockParts& memory, bool backward) const;
  std::array<u8*, 3> take_derivatives(BlockParts& memory, i64 rows, int count) const;
  Sweep take_sweep(BlockParts& memory, i64 rows, bool of_values, const SweepNeeds& needs) const;
  u8* take_spare(BlockParts& memory, i64 rows) const;
  // Segment 0 of a tape has the weights and the values' sweep. Segment 1 has the backward sweep
  // that involves no direction, and segment 2 both sweeps that involve just the first.
  void take_segment(BlockParts& memory, i64 rows, int segment, bool done,
                    SweepArrays& arrays) const;

 private:
  void add_gradient_parts(const WideKernels& kernels);

  nn::MlpShape shape_;
  bool curved_;
  bool one_chain_;
  int input_columns_;
  int widest_ = 0;
  std::vector<Layer> layers_;
  i64 weight_bytes_[2] = {};  // Without the transposes, and with them.
  int gradient_columns_ = 0;
  int gradient_tiles_ = 0;
  std::vector<GradientPart> parts_;
};

}  // namespace smalt::cuda
