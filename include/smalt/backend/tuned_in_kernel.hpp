// What a back end that compiles at run time may implement, to make networks faster within users'
// kernels. Without it they use nn::PortableEvaluator, whose header shows what an evaluator does.
#pragma once

#include <optional>

#include "kernels/nn/mlp.hpp"
#include "smalt/backend/workspace.hpp"

namespace smalt::nn {

// A class template over a plan, and the embedded header that defines it.
struct EvaluatorSource {
  const char* name;
  const char* header;
  // For one that reads the weights from the scratchpad: a class template over a kernel and the
  // offsets of its Networks, which copies them there and then calls the kernel.
  const char* stager = nullptr;
};

struct Staging {
  const EvaluatorSource* evaluator;  // One with a stager.
  i64 most_groups;                   // Each makes a copy, so more would lose by it.
};

class TunedInKernel {
 public:
  static constexpr const char* kName = "smalt::nn::TunedInKernel";

  virtual ~TunedInKernel() = default;

  // Null if the device is too old for it. It lasts as long as the process.
  virtual const EvaluatorSource* evaluator(Device device) = 0;
  // For so many bytes of packed weights, if they fit beside what `shape` asks for, and it pays.
  virtual std::optional<Staging> staging(Device device, LaunchShape shape, i64 bytes) = 0;
  // KernelSource::group_size for a kernel that reads so many bytes of weights in place, or zero.
  virtual int largest_group(Device device, i64 bytes) = 0;
  // Makes NetworkData::packed. The hidden layers' weights and biases count `frequency` times.
  virtual View<const u8> pack(Workspace& workspace, const MlpShape& shape, float frequency,
                              View<const float> parameters) = 0;
};

}  // namespace smalt::nn
