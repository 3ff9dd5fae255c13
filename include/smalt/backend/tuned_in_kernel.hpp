// What a back end that compiles at run time may implement, to make networks faster within users'
// kernels. Without it they use nn::PortableEvaluator, whose header shows what an evaluator does.
#pragma once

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

class TunedInKernel {
 public:
  static constexpr const char* kName = "smalt::nn::TunedInKernel";

  virtual ~TunedInKernel() = default;

  // Null if the device is too old for it. It lasts as long as the process.
  virtual const EvaluatorSource* evaluator(Device device) = 0;
  // One with a stager, if so many bytes of weights fit beside what `shape` asks for, and pay.
  virtual const EvaluatorSource* staged_evaluator(Device device, LaunchShape shape, i64 bytes) = 0;
  // Makes NetworkData::packed. The hidden layers' weights and biases count `frequency` times.
  virtual View<const u8> pack(Workspace& workspace, const MlpShape& shape, float frequency,
                              View<const float> parameters) = 0;
};

}  // namespace smalt::nn
