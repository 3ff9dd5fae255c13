#include "smalt/network_kernel.hpp"

#include <algorithm>
#include <list>
#include <set>

#include "nn/in_kernel/plan.hpp"
#include "nn/trainer.hpp"
#include "smalt/error.hpp"

namespace smalt {
namespace {

detail::ForkSafeMutex variants_mutex;

void check_model(const ModelArgument& argument, Device device) {
  const Model& model = *argument.model;
  if (model.device() != device) {
    throw std::invalid_argument(concat(argument.what, " is a model on ", model.device().name(),
                                       ", but the kernel runs on ", device.name(),
                                       "; make the model there, or load it there from a file"));
  }
  if (model.n_input_dims() != argument.inputs || model.n_output_dims() != argument.outputs) {
    throw std::invalid_argument(concat(argument.what, " is a model from ", model.n_input_dims(),
                                       " inputs to ", model.n_output_dims(),
                                       " outputs; it must be from ", argument.inputs, " to ",
                                       argument.outputs));
  }
}

}  // namespace

struct NetworkKernel::Variant {
  const nn::EvaluatorSource* evaluator;
  std::vector<const nn::KernelPlan*> plans;
  std::vector<i64> offsets;  // Of the Networks, which are the same at every launch.
  int largest_group = 0;

  i32 number_of(const nn::KernelPlan* plan) {
    if (std::ranges::count(plans, plan) == 0) plans.push_back(plan);
    return static_cast<i32>(std::ranges::find(plans, plan) - plans.begin());
  }
};

const Kernel& NetworkKernel::kernel_for(const Variant& variant) const {
  std::pair key{std::vector<const void*>(variant.plans.begin(), variant.plans.end()),
                variant.largest_group};
  key.first.push_back(variant.evaluator);
  const std::scoped_lock lock(variants_mutex);
  if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  KernelSource whole = source();
  if (whole.group_size == 0) whole.group_size = variant.largest_group;
  whole.source.insert(0, nn::networks_source(*variant.evaluator, variant.plans));
  if (const char* stager = variant.evaluator->stager) {
    for (const i64 offset : variant.offsets) whole.type += concat(", ", offset);
    whole.type = concat(stager, "<", whole.type, ">");
  }
  return kernels_.try_emplace(key, whole).first->second;
}

void NetworkKernel::launch_bytes(const Queue& queue, std::span<const std::byte> arguments,
                                 const std::vector<ModelArgument>& models, LaunchShape shape,
                                 Groups groups) const {
  if (models.empty()) return queue.launch_bytes(plain_, arguments, shape);
  // Taken in the order of their addresses, so that two threads cannot each wait for the other's.
  std::set<nn::Trainer*> trainers;
  for (const ModelArgument& argument : models) {
    check_model(argument, queue.device());
    trainers.insert(argument.model->trainer_.get());
  }
  std::list<std::scoped_lock<detail::CallMutex>> turns;
  for (nn::Trainer* trainer : trainers) turns.emplace_back(trainer->mutex);
  const QueueVisit visit(queue.device().queue(), queue);

  auto* const tuned = queue.device().tuned<nn::TunedInKernel>();
  const nn::EvaluatorSource* const faster = tuned ? tuned->evaluator(queue.device()) : nullptr;
  Variant variant{faster ? faster : &nn::kPortableEvaluator};
  nn::Workspace workspace(queue);
  i64 packed_bytes = 0;
  for (const ModelArgument& argument : models) {
    nn::Trainer& trainer = *argument.model->trainer_;
    if (!trainer.kernel_plan)
      trainer.kernel_plan = &nn::KernelPlan::of(*argument.model, argument.what);
    detail::NetworkData& data = *argument.member;
    data = {.parameters = trainer.inference_parameters(),
            .level_limit = trainer.controls->level_limit(),
            .plan = variant.number_of(trainer.kernel_plan)};
    if (faster == nullptr) continue;
    // Packed for each launch, and so for each replay: there is no copy that could go stale.
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
    data.packed = tuned->pack(workspace, trainer.network.mlp()->shape(),
                              trainer.kernel_plan->frequency, data.parameters);
    data.staged_at = static_cast<i32>(packed_bytes);
    packed_bytes += data.packed.size();
    variant.offsets.push_back(reinterpret_cast<const std::byte*>(&data) - arguments.data());
  }
  const auto staging = faster ? tuned->staging(queue.device(), shape, packed_bytes) : std::nullopt;
  if (staging && (groups == Groups::at_most || shape.groups <= staging->most_groups)) {
    variant.evaluator = staging->evaluator;
    shape.groups = std::min(shape.groups, staging->most_groups);
    shape.scratch_bytes += packed_bytes;
  } else if (faster != nullptr) {
    variant.largest_group = tuned->largest_group(queue.device(), packed_bytes);
  }
  queue.launch_bytes(kernel_for(variant), arguments, shape);
}

}  // namespace smalt
