// The optimizers' fused steps, with one launch for each parameter.
#include "call.hpp"

namespace smalt::shim {
namespace {

View<const float> scalar_in(const Call& call, const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return {};
  const Tensor scalar = call.view(value.toTensor());
  TORCH_CHECK(scalar.dtype == DType::float32 && scalar.count() == 1,
              "a fused optimizer's steps, grad_scale and found_inf must each be one float32");
  return scalar.view<const float>();
}

// `states` names the lists that OptimizerStep takes after the gradients.
void step_all(const Call& call, const std::array<const char*, 3>& states,
              StepSettings<double> settings, StepOptions options) {
  settings.rate = call.real("lr");
  settings.weight_decay = call.real("weight_decay");
  settings.epsilon = call.real("eps");
  options.maximize = call.flag("maximize");
  options.gradient_scale = scalar_in(call, call["grad_scale"]);
  options.skip = scalar_in(call, call["found_inf"]);
  for (std::size_t i = 0; i < call["self"].toListRef().size(); ++i) {
    const auto input = [&](const char* name) {
      const bool given = call.has(name) && !call[name].toListRef().empty();
      return given ? Input(call.view(call[name].toListRef().at(i).toTensor())) : Input(0);
    };
    if (call.has("state_steps"))
      options.step = scalar_in(call, call["state_steps"].toListRef().at(i));
    step(call.queue(),
         std::array{input("self"), input("grads"), input(states[0]), input(states[1]),
                    input(states[2])},
         settings, options);
  }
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
