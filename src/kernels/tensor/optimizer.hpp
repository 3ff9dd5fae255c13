// PyTorch's optimizers, each as one pass over a parameter and its state.
#pragma once

#include "kernels/tensor/vector_list.hpp"

namespace smalt::tensor {

enum class Method : u8 { sgd, adagrad, adam };

template <class T>
struct StepSettings {
  T rate = 0;
  T rate_decay = 0;
  T weight_decay = 0;
  T epsilon = 0;
  // One less the momentum, or Adam's betas, since float would lose most of their difference from 1.
  T forgetting[2] = {1, 1};
  T dampening = 0;
};

struct StepOptions {
  Method method = Method::sgd;
  bool maximize = false;
  bool decoupled_decay = false;
  bool nesterov = false;
  bool first = false;  // SGD's momentum is not yet initialised.
  // Scalars on the device, which may be absent.
  View<const float> gradient_scale;
  View<const float> skip;

  SMALT_INLINE bool is_skipped() const { return !skip.empty() && skip[0] != 0; }
};

// The inputs are the parameter, its gradient and up to three tensors of state.
template <class T, class Plan>
class Updater {
 public:
  static constexpr int kRun = Plan::kRun;

  // `step` counts from 1.
  SMALT_INLINE Updater(const StepSettings<T>& settings, const StepOptions& options, T step)
      : settings_(settings),
        options_(options),
        step_(step),
        corrections_{-expm1(step * log1p(-settings.forgetting[0])),
                     sqrt(-expm1(step * log1p(-settings.forgetting[1])))} {}

  SMALT_INLINE void update_run(const Walk& walk, const Cursor& cursor, int count) const {
    alignas(64) T runs[kMaxInputs][kRun];
    Plan::load(walk, cursor, count, runs);
    if (!options_.gradient_scale.empty()) {
      const T scale = options_.gradient_scale[0];
      for_lanes<kRun>(count, [&](int i) { runs[1][i] /= scale; });
      Plan::template put<2>(walk, cursor, count, runs[1]);
    }
    update(runs, count);
    Plan::template put<1>(walk, cursor, count, runs[0]);
    Plan::template put<3>(walk, cursor, count, runs[2]);
    Plan::template put<4>(walk, cursor, count, runs[3]);
    Plan::template put<5>(walk, cursor, count, runs[4]);
  }

 private:
  SMALT_INLINE void update(T (&runs)[kMaxInputs][kRun], int count) const {
    const StepSettings<T> s = settings_;
    const T sign = options_.maximize ? -1 : 1;
    const T coupled = options_.decoupled_decay ? 0 : s.weight_decay;
    const T kept = 1 - s.rate * (s.weight_decay - coupled);
    const auto each = [&](const auto& change) {
      for_lanes<kRun>(count, [&](int i) {
        const T gradient = sign * runs[1][i] + (coupled != 0 ? coupled * runs[0][i] : 0);
        runs[0][i] = runs[0][i] * kept - change(gradient, runs[2][i], runs[3][i], runs[4][i]);
      });
    };
    if (options_.method == Method::sgd) {
      const T momentum = 1 - s.forgetting[0];
      each([&, first = options_.first, nesterov = options_.nesterov](T g, T& velocity, T&, T&) {
        velocity = first ? g : momentum * velocity + (1 - s.dampening) * g;
        return s.rate * (nesterov ? g + momentum * velocity : velocity);
      });
    } else if (options_.method == Method::adagrad) {
      const T rate = s.rate / (1 + (step_ - 1) * s.rate_decay);
      each(
          [&](T g, T& squares, T&, T&) { return rate * g / (sqrt(squares += g * g) + s.epsilon); });
    } else {
      const T rate = s.rate / corrections_[0];
      each([&, correction = corrections_[1]](T g, T& mean, T& square, T& largest) {
        mean += s.forgetting[0] * (g - mean);
        square += s.forgetting[1] * (g * g - square);
        largest = Maximum::at(largest, square);  // From a constant 0, without AMSGrad.
        return rate * mean / (sqrt(largest) / correction + s.epsilon);
      });
    }
  }

  const StepSettings<T>& settings_;
  const StepOptions& options_;
  T step_;
  T corrections_[2];
};

template <class T>
struct OptimizerStep {
  static constexpr const char* kHeader = "kernels/tensor/optimizer.hpp";

  Walk walk;
  StepSettings<T> settings;
  StepOptions options;
  View<const float> step;  // May be absent.

  void operator()(Group& group) const {
    if (options.is_skipped()) return;
    const Updater<T, Interpreted> updater(settings, options, step.empty() ? 1 : step[0]);
    for (const i64 run : group.items(walk.runs(kPortableRun))) {
      Cursor cursor = walk.start(walk.layout);
      const int count = Interpreted::enter_run(walk, cursor, run);
      updater.update_run(walk, cursor, count);
    }
  }
};

// Many parameters, with a specialised plan. In place of a result, each has the address of its step.
template <class T, class Plan>
struct StepEach {
  VectorList list;
  StepSettings<T> settings;
  StepOptions options;

  SMALT_INLINE void operator()(Group& group) const {
    if (options.is_skipped()) return;
    const VectorList::Part& part = list.part_of(group);
    const float* step = bit_cast<const float*>(part.operands[0]);
    const Updater<T, Plan> updater(settings, options, step == nullptr ? 1 : *step);
    part.for_each_run<Plan>(group, [&](const Expression& each, const Cursor& cursor, int count) {
      updater.update_run(each.walk, cursor, count);
    });
  }
};

}  // namespace smalt::tensor
