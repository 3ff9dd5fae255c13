// The steps of SyncBatchNorm, between which processes exchange their statistics. PyTorch has them
// only for CUDA. Channels are the second dimension, and statistics are kept in float32 or wider.
#include <ATen/TensorOperators.h>

#include "call.hpp"

namespace smalt::shim {
namespace {

at::Tensor at_least_float32(const at::Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

// A value for each channel, shaped to broadcast over the input.
at::Tensor by_channel(const Call& call, std::string_view name) {
  at::DimVector sizes(call.tensor("input").dim(), 1);
  sizes[1] = -1;
  return call.tensor(name).reshape(sizes);
}

at::DimVector all_but_channels(const Call& call) {
  at::DimVector dims{0};
  for (i64 d = 2; d < call.tensor("input").dim(); ++d) dims.push_back(d);
  return dims;
}

at::Tensor centred_input(const Call& call) {
  return at_least_float32(call.tensor("input")) - by_channel(call, "mean");
}

// What a centred input is multiplied by.
at::Tensor channel_gain(const Call& call) {
  const at::Tensor gain = by_channel(call, "invstd");
  return call.has("weight") ? gain * by_channel(call, "weight") : gain;
}

void local_statistics(Call& call) {
  const at::Tensor x = at_least_float32(call.tensor("input"));
  call.give(x.mean(all_but_channels(call)));
  call.give(x.var(at::IntArrayRef(all_but_channels(call)), /*unbiased=*/false)
                .add(call.real("eps"))
                .rsqrt());
}

// Each process's statistics are a row. One that had no input has a count and an `invstd` of zero.
void joint_statistics(Call& call) {
  const at::Tensor& means = call.tensor("mean");
  const at::Tensor counts = call.tensor("counts").to(means.scalar_type()).unsqueeze(1);
  const at::Tensor total = counts.sum();
  const at::Tensor mean = (means * counts).sum(0) / total;
  const at::Tensor variances =
      (call.tensor("invstd").pow(-2) - call.real("eps")).masked_fill(counts.eq(0), 0);
  const at::Tensor squares = ((variances + (means - mean).square()) * counts).sum(0);
  const auto update = [&](std::string_view name, const at::Tensor& value) {
    if (!call.has(name)) return;
    call.tensor(name).lerp_(value.to(call.tensor(name).scalar_type()), call.real("momentum"));
  };
  update("running_mean", mean);
  update("running_var", squares / (total - 1));
  call.give(mean);
  call.give((squares / total + call.real("eps")).rsqrt());
}

void apply_statistics(Call& call) {
  const at::Tensor y = centred_input(call).mul_(channel_gain(call));
  if (call.has("bias")) y.add_(by_channel(call, "bias"));
  call.give(y.to(call.tensor("input").scalar_type()));
}

void local_gradient_sums(Call& call) {
  const at::Tensor gradient = at_least_float32(call.tensor("grad_out"));
  const at::Tensor plain = gradient.sum(all_but_channels(call));
  const at::Tensor centred = centred_input(call).mul_(gradient).sum(all_but_channels(call));
  const auto of_parameter = [&](std::string_view wanted, const at::Tensor& value) {
    return call.flag(wanted) ? value.to(call.tensor("weight").scalar_type(), false, /*copy=*/true)
                             : at::Tensor();
  };
  call.give(plain);
  call.give(centred);
  call.give(of_parameter("weight_g", centred * call.tensor("invstd")));
  call.give(of_parameter("bias_g", plain));
}

void gradient_from_joint_sums(Call& call) {
  const at::Tensor total = call.tensor("count").sum();
  const at::Tensor slope =
      by_channel(call, "sum_dy_xmu") * by_channel(call, "invstd").square() / total;
  const at::Tensor fitted =
      (by_channel(call, "sum_dy") / total).addcmul(centred_input(call), slope);
  call.give((call.tensor("grad_out") - fitted)
                .mul_(channel_gain(call))
                .to(call.tensor("input").scalar_type()));
}

const Operators kBatchStatisticsOperators{
    {"batch_norm_stats.", local_statistics},
    {"batch_norm_gather_stats_with_counts.", joint_statistics},
    {"batch_norm_elemt.", apply_statistics},
    {"batch_norm_backward_reduce.", local_gradient_sums},
    {"batch_norm_backward_elemt.", gradient_from_joint_sums},
};

}  // namespace
}  // namespace smalt::shim
