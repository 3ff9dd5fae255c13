// An encoding, a network or both, as a function of parameters that the caller keeps. This is the
// layer for frameworks with their own losses and optimizers; smalt::Model has its own.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "smalt/buffer.hpp"

namespace smalt {

namespace nn {
class Network;
}

// Gives device memory, aligned to 256 bytes, that is safe to reuse in the queue's order.
using ScratchAllocator = std::function<std::shared_ptr<void>(i64 bytes)>;

// A named part of the flat parameters: a layer's weights or biases, or a grid's level.
struct ParameterBlock {
  std::string name;
  i64 offset = 0;
  i64 rows = 0;
  i64 columns = 0;  // Zero for a vector.
};

inline constexpr std::string_view kGridIndexingWarning =
    "tiny-cuda-nn 1.x and 2.0 index this grid's finer levels differently, and 2.0's rule is in "
    "use. "
    "For a checkpoint from 1.x, add \"indexing\": \"1.x\" to the grid's config or set "
    "SMALT_GRID_INDEXING=1.x; 2.0 in either place ends this warning";

// Memory in which a call leaves what it has worked out, so that later calls need not repeat that.
// It has up to three segments, which these calls fill in turn, all with the same input, parameters
// and max_level:
//
//   0  forward, with no direction
//   1  backward, with no direction
//   2  backward, with segment 1's output gradient and one direction
//
// A backward call reads the segments before its own. For those to hold, it must have the output
// gradient and the first direction of the calls that filled them. Any call may have fewer segments.
using Tape = std::span<const View<u8>>;

// One call's arrays, all on the queue's device. Matrices are float16, bfloat16 or float32. No
// result may overlap another array.
struct ModuleCall {
  // A way in which the input and the parameters vary. Either part may be absent.
  struct Direction {
    Matrix input;
    View<const float> parameters;
  };

  Queue queue;
  Matrix input;
  View<const float> parameters;
  // With one or two directions, each result is differentiated along each of them in turn.
  std::span<const Direction> directions;
  const ScratchAllocator* allocator = nullptr;  // By default, the queue's cache.
  bool deterministic = false;                   // Makes a grid's gradient repeatable.
  // Each grid uses this many of its levels, and the finer ones give zeros. By default, all.
  std::optional<int> max_level;
  // An ensemble has several members. `parameters`, their directions and their gradient then hold
  // one vector after another, and the members take equal runs of the rows, in order.
  i64 members = 1;
  Tape tape;  // Optional. Segments are aligned to 64 bytes, and have Module::tape_bytes().
};

// A function's derivatives along each axis of its input. In `first` and `second`, column
// `output * inputs + axis` belongs to that output and that axis. Any of the three may be absent.
struct AxisDerivatives {
  Matrix value;
  Matrix first;   // The Jacobian.
  Matrix second;  // The diagonal of each output's Hessian.
};

// Any thread may call a Module.
class SMALT_API Module {
 public:
  // The configs are JSON text. Without a network, `n_output_dims` is the encoding's to decide.
  // Either 16-bit precision has float32's range.
  Module(Device device, int n_input_dims, std::optional<int> n_output_dims,
         const std::optional<std::string>& encoding, const std::optional<std::string>& network,
         DType precision);

  Device device() const;
  int n_input_dims() const;
  int n_output_dims() const;
  i64 n_params() const;
  // Of the grid that has most, or zero without a grid.
  int n_levels() const;
  std::vector<ParameterBlock> parameter_blocks() const;
  std::vector<float> initial_params(u64 seed) const;
  // The configs as JSON, with every default filled in.
  const std::string& hyperparams() const { return hyperparams_; }
  // JSON with what the encoding's config works out to, for exporters: each part's columns and
  // parameters, and each level's scales and hash. Its form may change between versions.
  std::string encoding_layout() const;
  // Whether loading parameters from elsewhere deserves kGridIndexingWarning.
  bool grid_indexing_is_ambiguous() const;

  // Zero if the call that would fill that segment has no use for it, as in any narrow network.
  i64 tape_bytes(i64 rows, int segment) const;

  void forward(const ModuleCall& call, const Matrix& output) const;
  // Overwrites whichever of the two gradients are not empty. The input's is row-major. A call with
  // directions may also have a `value_gradient`, and then adds what a call without them would give
  // for that; it fills no segment of a tape.
  void backward(const ModuleCall& call, const Matrix& output_gradient, View<float> input_gradient,
                View<float> parameter_gradient, const Matrix& value_gradient = {}) const;

  // The same two for the outputs and their derivatives together. The call must have no directions,
  // and a tape is ignored.
  void derivatives(const ModuleCall& call, const AxisDerivatives& results) const;
  void derivatives_backward(const ModuleCall& call, const AxisDerivatives& result_gradients,
                            View<float> input_gradient, View<float> parameter_gradient) const;

 private:
  std::shared_ptr<nn::Network> network_;
  std::string hyperparams_;
};

}  // namespace smalt
