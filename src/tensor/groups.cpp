// Group normalisation. Where the channels come last, a group's are too few to make a run. So each
// channel is summarised first, with all of an image's side by side, and then each group.
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

bool has_short_runs(const Tensor& x) {
  constexpr i64 kWorthMoreLaunches = 1 << 15;
  return x.strides[2] == 1 && x.strides[3] > 1 && x.sizes[3] > 1 && x.count() >= kWorthMoreLaunches;
}

// Tensors of [image, group, channel, place, neighbour]. To fill a CPU's long runs, a few
// neighbouring places count as further channels.
class PerChannel {
 public:
  PerChannel(const Queue& queue, const Tensor& x) : queue_(queue), x_(x) {
    const i64 room = is_serial(queue) ? kSerialRun / x.sizes.product(1, 3) : 1;
    while (2 * neighbours_ <= room && x.sizes[3] % (2 * neighbours_) == 0) neighbours_ *= 2;
  }

  i64 per_group() const { return x_.sizes[2] * neighbours_; }

  // Of a tensor with x's shape.
  Tensor split(Tensor whole) const {
    whole.sizes[3] /= neighbours_;
    whole.sizes.push_back(neighbours_);
    whole.strides.push_back(whole.strides[3]);
    whole.strides[3] *= neighbours_;
    return whole;
  }
  // Of one that is the same for all places.
  static Tensor shared(const Tensor& values) { return values.with_unit(values.rank()); }

  Tensor empty() const {
    const Dims sizes{x_.sizes[0], 1, neighbours_, x_.sizes[1], x_.sizes[2]};
    return Tensor::empty(queue_, compute_type(x_.dtype), sizes).transposed(1, 3).transposed(2, 4);
  }
  // Unlike a broadcast, this lets a walk merge the groups, the channels and the neighbours.
  Input spread(const Input& values) const {
    if (values.source != Source::memory) return values;
    const Tensor all = empty();
    copy(queue_, all, shared(values.tensor));
    return all;
  }

 private:
  const Queue& queue_;
  const Tensor& x_;
  i64 neighbours_ = 1;
};

}  // namespace

// A group's variance is the mean of its channels' variances, plus the variance of their means.
void normalize_groups(const Queue& queue, const Normalization& task) {
  if (!has_short_runs(task.x)) return normalize(queue, task);
  const PerChannel channels(queue, task.x);
  const Tensor x = channels.split(task.x);
  const Tensor scale = PerChannel::shared(task.scale);
  const Tensor means = channels.empty();
  const Tensor variances = channels.empty();
  moments(queue, means, variances, x);
  moments(queue, PerChannel::shared(task.mean.tensor), scale, means);
  map<Add>(queue, variances, variances, scale, 1);
  reduce(queue, Fold::sum, kFunction<Copy>, scale, std::array{Input(variances)},
         channels.per_group());
  map<InverseDeviation>(queue, scale, scale, task.epsilon);
  map<Normalize>(queue, channels.split(task.result), x, channels.spread(task.mean),
                 channels.spread(task.scale), channels.spread(task.weight),
                 channels.spread(task.bias));
}

}  // namespace smalt::tensor
