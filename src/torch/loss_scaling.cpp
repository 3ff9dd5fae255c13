// The two steps of GradScaler.
#include "idioms.hpp"
#include "tensor/losses.hpp"

namespace smalt::shim {
namespace {

Tensor lone_element(const Call& call, std::string_view name, DType dtype = DType::float32) {
  const Tensor given = call.input(name);
  TORCH_CHECK(given.count() == 1 && given.dtype == dtype, name, " must be one element of ", dtype,
              ", but is ", given.sizes, " of ", given.dtype);
  return given.viewed({});
}

void check_and_unscale(Call& call) {
  std::vector<Tensor> gradients;
  for (const c10::IValue& value : call["self"].toListRef()) {
    const at::Tensor& gradient = value.toTensor();
    require_floating(call, gradient);
    const Tensor given = call.view(gradient);
    gradients.push_back(gradient.is_non_overlapping_and_dense()
                            ? Tensor::dense(given.data, given.dtype, {given.count()})
                            : given);
  }
  unscale(call.queue(), gradients, lone_element(call, "inv_scale"),
          lone_element(call, "found_inf"));
}

void update_scale(Call& call) {
  const Queue& queue = call.queue();
  const Tensor scale = lone_element(call, "self");
  const Tensor streak = lone_element(call, "growth_tracker", DType::int32);
  const Tensor failed = lone_element(call, "found_inf");
  map<Add>(queue, streak, streak, 1, 1);
  const Tensor is_due =
      mapped<Equal>(call, DType::boolean, streak, call.integer("growth_interval"));
  const Tensor next = mapped<Multiply>(call, scale.dtype, scale, call.real("scale_growth_factor"));
  map<ReplaceNonFinite>(queue, next, next, scale, scale, scale);
  map<Where>(queue, next, is_due, next, scale);
  map<Where>(queue, scale, failed,
             mapped<Multiply>(call, scale.dtype, scale, call.real("scale_backoff_factor")), next);
  map<Where>(queue, streak, mapped<LogicalOr>(call, DType::boolean, failed, is_due), 0, streak);
  call.give(call.tensor());
}

const Operators kLossScalingOperators{
    {"_amp_foreach_non_finite_check_and_unscale_.", check_and_unscale},
    {"_amp_update_scale_.", update_scale},
};

}  // namespace
}  // namespace smalt::shim
