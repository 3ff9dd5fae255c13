// Group normalisation. Where the channels come last, a group's are too few to make a run. So each
// channel is summarised first, with all of an image's side by side, and then each group.
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

bool has_short_runs(const Tensor& x) {
  constexpr i64 kWorthMoreLaunches = 1 << 15;
  return x.strides[2] == 1 && x.strides[3] > 1 && x.sizes[3] > 1 && x.count() >= kWorthMoreLaunches;
}

// Tensors with a value for each channel of each image.
class PerChannel {
 public:
  PerChannel(const Queue& queue, const Tensor& x) : queue_(queue), x_(x) {}

  Tensor empty() const {
    return Tensor::empty(queue_, compute_type(x_.dtype),
                         {x_.sizes[0], x_.sizes[1], x_.sizes[2], 1});
  }
  // Unlike a broadcast, this lets a walk merge the groups with their channels.
  Tensor spread(const Input& per_group) const {
    Tensor all = empty();
    copy(queue_, all, per_group);
    return all;
  }

 private:
  const Queue& queue_;
  const Tensor& x_;
};

}  // namespace

// A group's variance is the mean of its channels' variances, plus the variance of their means.
void normalize_groups(const Queue& queue, const Normalization& task) {
  const Tensor& x = task.x;
  if (!has_short_runs(x)) return normalize(queue, task);
  const PerChannel channels(queue, x);
  const Tensor means = channels.empty();
  const Tensor variances = channels.empty();
  moments(queue, means, variances, x);
  moments(queue, task.mean.tensor, task.scale, means);
  map<Add>(queue, variances, variances, task.scale, 1);
  reduce(queue, Fold::sum, kFunction<Copy>, task.scale, std::array{Input(variances)}, x.sizes[2]);
  map<InverseDeviation>(queue, task.scale, task.scale, task.epsilon);
  map<Normalize>(queue, task.result, x, channels.spread(task.mean), channels.spread(task.scale),
                 task.weight, task.bias);
}

void differentiate_groups(const Queue& queue, const NormalizationGradients& task) {
  const Tensor& x = task.x;
  if (!has_short_runs(x)) return differentiate(queue, task);
  const PerChannel channels(queue, x);
  const Tensor mean = channels.spread(task.mean);
  const Tensor scale = channels.spread(task.scale);
  const Tensor tilts = channels.empty();
  const Tensor shifts = channels.empty();
  differentiate(queue, {.x = x,
                        .mean = mean,
                        .scale = scale,
                        .gradient = task.gradient,
                        .of_weight = tilts,
                        .of_bias = shifts});
  if (task.of_weight) reduce(queue, Fold::sum, *task.of_weight, tilts);
  if (task.of_bias) reduce(queue, Fold::sum, *task.of_bias, shifts);
  if (!task.of_x) return;
  const auto group_mean = [&](const Tensor& sums) {
    const Tensor per_group = Tensor::empty(queue, sums.dtype, task.scale.sizes);
    reduce(queue, Fold::sum, kFunction<Multiply>, per_group, std::array{Input(sums), task.weight},
           x.sizes.product(2));
    return channels.spread(per_group);
  };
  map<NormalizeGradient>(queue, *task.of_x, x, mean, scale, task.weight, task.gradient,
                         group_mean(shifts), group_mean(tilts));
}

}  // namespace smalt::tensor
