// The optimizers' fused steps.
#include "vectors.hpp"

namespace smalt::shim {
namespace {

View<const float> scalar_in(const Call& call, const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return {};
  const Tensor scalar = call.view(value.toTensor());
  TORCH_CHECK(scalar.dtype == DType::float32 && scalar.count() == 1,
              "a fused optimizer's steps, grad_scale and found_inf must each be one float32");
  return scalar.view<const float>();
}

// `states` names the lists that Updater takes after the gradients.
void step_all(const Call& call, const std::array<const char*, 3>& states,
              StepSettings<double> settings, StepOptions options) {
  settings.rate = call.real("lr");
  settings.weight_decay = call.real("weight_decay");
  settings.epsilon = call.real("eps");
  options.maximize = call.flag("maximize");
  options.gradient_scale = scalar_in(call, call["grad_scale"]);
  options.skip = scalar_in(call, call["found_inf"]);
  const auto list = [&](const char* name) {
    return call.has(name) ? call[name].toListRef() : c10::ArrayRef<c10::IValue>();
  };
  const std::array lists{list("self"), list("grads"), list(states[0]), list(states[1]),
                         list(states[2])};
  const auto counts = list("state_steps");
  std::vector<Vectors> together;
  for (std::size_t i = 0; i < lists[0].size(); ++i) {
    const at::Tensor& parameter = lists[0][i].toTensor();
    const View<const float> count =
        counts.empty() ? View<const float>{} : scalar_in(call, counts.at(i));
    const auto is_alike = [&](c10::ArrayRef<c10::IValue> tensors) {
      return tensors.empty() || lies_like(tensors.at(i).toTensor(), parameter);
    };
    if (parameter.device() == call.device() && std::ranges::all_of(lists, is_alike)) {
      Vectors& vectors = together.emplace_back(vectors_like(parameter, 0));
      vectors.operands[0].data = const_cast<float*>(count.data());
      for (std::size_t k = 0; k < lists.size(); ++k) {
        if (!lists[k].empty()) vectors.operands[k + 1].data = address_of(lists[k][i].toTensor());
      }
      continue;
    }
    const auto input = [&](int k) {
      return lists.at(k).empty() ? Input(0) : Input(call.view(lists.at(k).at(i).toTensor()));
    };
    step(call.queue(), std::array{input(0), input(1), input(2), input(3), input(4)}, count,
         settings, options);
  }
  step_each(call.queue(), together, settings, options);
}

void adam(Call& call) {
  step_all(
      call, {"exp_avgs", "exp_avg_sqs", call.flag("amsgrad") ? "max_exp_avg_sqs" : ""},
      {.forgetting = {1 - call.real("beta1"), 1 - call.real("beta2")}},
      {.method = Method::adam, .decoupled_decay = call.schema().name() == "aten::_fused_adamw_"});
}

void sgd(Call& call) {
  const double momentum = call.real("momentum");
  if (call.flag("is_first_step")) {  // The kernel loads the buffers, which are uninitialised.
    for (const at::Tensor& buffer : call["momentum_buffer_list"].toTensorVector()) buffer.zero_();
  }
  step_all(call, {momentum == 0 ? "" : "momentum_buffer_list", "", ""},
           {.forgetting = {1 - momentum, 1}, .dampening = call.real("dampening")},
           {.method = Method::sgd,
            .nesterov = call.flag("nesterov"),
            .first = momentum == 0 || call.flag("is_first_step")});
}

void adagrad(Call& call) {
  step_all(call, {"state_sums", "", ""}, {.rate_decay = call.real("lr_decay")},
           {.method = Method::adagrad});
}

const Operators kOptimizerOperators{
    {"_fused_adam_ _fused_adamw_", adam},
    {"_fused_sgd_", sgd},
    {"_fused_adagrad_", adagrad},
};

}  // namespace
}  // namespace smalt::shim
