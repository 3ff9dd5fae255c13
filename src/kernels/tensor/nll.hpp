// The negative log-likelihood of class indices, and its gradient.
#pragma once

#include "kernels/tensor/alarm.hpp"
#include "kernels/tensor/lanes.hpp"

namespace smalt::tensor {

enum class LossReduction : u8 { none, mean, sum };  // Numbered as in PyTorch.

// Few of the scores are touched, so all Elements here may be narrow on any device.
template <class T>
struct NllLoss {
  static constexpr const char* kHeader = "kernels/tensor/nll.hpp";

  // A forward pass of several groups leaves their sums, which one group then finishes.
  enum class Pass : u8 { forward, finishing, backward };

  Elements<T> scores;  // [samples, classes, inner]. Backward: their gradient, zero at first.
  View<const i64> targets;
  Elements<T> weights;  // Of the classes. May be empty.
  Elements<T> losses;   // Backward: their gradient.
  Elements<T> total;    // Of the targets' weights.
  View<T> sums;         // A loss and a weight for each group.
  i64 classes;
  i64 inner;
  i64 ignored;
  LossReduction reduction;
  Pass pass;
  Alarm alarm;

  void operator()(Group& group) const {
    Sum loss;
    Sum weight;
    if (pass == Pass::finishing) {
      for (const i64 i : group.each(sums.size() / 2)) {
        loss.add(sums[2 * i]);
        weight.add(sums[2 * i + 1]);
      }
    } else {
      for (const i64 i : group.items(targets.size())) visit(group, i, loss, weight);
    }
    if (pass == Pass::backward) return;
    const T all_losses = group.sum(loss.value());
    const T all_weights = group.sum(weight.value());
    if (group.rank() != 0) return;
    if (group.count() > 1) {
      sums[2 * group.index()] = all_losses;
      sums[2 * group.index() + 1] = all_weights;
      return;
    }
    store(total, 0, all_weights);
    if (reduction == LossReduction::none) return;
    store(losses, 0, reduction == LossReduction::mean ? all_losses / all_weights : all_losses);
  }

 private:
  // In blocks, since one CPU thread may add millions of terms.
  struct Sum {
    T earlier = 0;
    T recent = 0;
    u32 terms = 0;

    SMALT_INLINE void add(T term) {
      recent += term;
      if (++terms % 1024 != 0) return;
      earlier += recent;
      recent = 0;
    }
    SMALT_INLINE T value() const { return earlier + recent; }
  };

  static SMALT_INLINE T load(const Elements<T>& from, i64 at) {
    return from.template load<is_same<T, float>>(at);
  }
  static SMALT_INLINE void store(const Elements<T>& to, i64 at, T value) {
    to.template store<is_same<T, float>>(at, value);
  }

  SMALT_INLINE void visit(const Group& group, i64 i, Sum& all_losses, Sum& all_weights) const {
    const i64 target = targets[i];
    const bool is_class = target >= 0 && target < classes;
    const bool is_own = reduction == LossReduction::none;
    if (!is_class && target != ignored) alarm.raise(group, target, classes);
    if (!is_class || target == ignored) {
      if (is_own && pass == Pass::forward) store(losses, i, 0);
      return;
    }
    i64 sample = i;
    const i64 column = inner == 1 ? 0 : take_digit(sample, inner);
    const i64 at = (sample * classes + target) * inner + column;
    const T weight = weights.size == 0 ? 1 : load(weights, target);
    if (pass == Pass::backward) {
      const T divisor = reduction == LossReduction::mean ? load(total, 0) : 1;
      return store(scores, at, -load(losses, is_own ? i : 0) / divisor * weight);
    }
    const T loss = -load(scores, at) * weight;
    if (is_own) store(losses, i, loss);
    all_losses.add(loss);
    all_weights.add(weight);
  }
};

}  // namespace smalt::tensor
