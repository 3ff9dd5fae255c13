// Launching a kernel that calls models. See docs/networks-in-kernels.md.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "smalt/kernel/network.hpp"
#include "smalt/model.hpp"

namespace smalt {

// A Network member of a kernel's arguments, and the model that it is to stand for.
struct ModelArgument {
  template <int Inputs, int Outputs>
  ModelArgument(Network<Inputs, Outputs>& network, const Model& given)
      : ModelArgument(network.data, given, Inputs, Outputs, "a Network") {}
  ModelArgument(detail::NetworkData& data, const Model& given, int n_inputs, int n_outputs,
                std::string_view name)
      : member(&data), model(&given), inputs(n_inputs), outputs(n_outputs), what(name) {}

  detail::NetworkData* member;
  const Model* model;
  int inputs;
  int outputs;
  std::string_view what;  // Names it in errors.
};

// Whether a launch may take fewer groups than its shape says, as one that loops over its items may.
// A GPU can then afford to give each group a copy of a large network's weights.
enum class Groups : u8 { exactly, at_most };

// A kernel with Network members. It is compiled once for each combination of architectures that
// they are given, and reads the weights as they are when it runs. Any thread may launch it.
class SMALT_API NetworkKernel {
 public:
  explicit NetworkKernel(KernelSource source) : plain_(std::move(source)) {}

  const KernelSource& source() const { return plain_.source(); }

  // Fills in the members of `arguments` that `models` name, which must be all its Networks.
  template <class Arguments>
  void launch(const Queue& queue, Arguments& arguments, const std::vector<ModelArgument>& models,
              LaunchShape shape, Groups groups = Groups::exactly) const {
    static_assert(std::is_trivially_copyable_v<Arguments>, "kernels travel as bytes");
    launch_bytes(queue, std::as_bytes(std::span(&arguments, 1)), models, shape, groups);
  }
  void launch_bytes(const Queue& queue, std::span<const std::byte> arguments,
                    const std::vector<ModelArgument>& models, LaunchShape shape,
                    Groups groups) const;

 private:
  struct Variant;
  const Kernel& kernel_for(const Variant& variant) const;

  Kernel plain_;  // For a launch without models.
  // By plans and evaluator, and by the bound on a group's size.
  mutable std::map<std::pair<std::vector<const void*>, int>, Kernel> kernels_;
};

}  // namespace smalt
