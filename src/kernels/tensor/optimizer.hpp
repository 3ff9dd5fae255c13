// PyTorch's optimizers, each as one pass over a parameter and its state.
#pragma once

#include "kernels/tensor/map.hpp"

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
  View<const float> step;
  View<const float> gradient_scale;
  View<const float> skip;
};

// The walk's inputs are the parameter, its gradient and up to three tensors of state.
template <class T>
struct OptimizerStep {
  static constexpr const char* kHeader = "kernels/tensor/optimizer.hpp";

  Walk walk;
  StepSettings<T> settings;
  StepOptions options;

  void operator()(Group& group) const {
    if (!options.skip.empty() && options.skip[0] != 0) return;
    const Layout& layout = walk.layout;
    const T step = options.step.empty() ? 1 : options.step[0];
    const T corrections[] = {-expm1(step * log1p(-settings.forgetting[0])),
                             sqrt(-expm1(step * log1p(-settings.forgetting[1])))};
    const bool scaled = !options.gradient_scale.empty();
    const T scale = scaled ? options.gradient_scale[0] : 1;
    alignas(64) T runs[kMaxInputs][kPortableRun];
    for (const i64 run : group.items(walk.runs(kPortableRun))) {
      Cursor cursor = walk.start(layout);
      const int count = walk.enter_run(layout, cursor, run, kPortableRun);
      Interpreted::load(walk, cursor, count, runs);
      if (scaled) for_lanes<kPortableRun>(count, [&](int i) { runs[1][i] /= scale; });
      update(runs, count, step, corrections);
      for (int k = 1; k <= layout.inputs; ++k) {
        if (layout.formats[k].source != Source::memory || (k == 2 && !scaled)) continue;
        Interpreted::store(walk, cursor.at[k], count, runs[k - 1], k);
      }
    }
  }

 private:
  void update(T (&runs)[kMaxInputs][kPortableRun], int count, T step,
              const T (&corrections)[2]) const {
    const StepSettings<T> s = settings;
    const T sign = options.maximize ? -1 : 1;
    const T coupled = options.decoupled_decay ? 0 : s.weight_decay;
    const T kept = 1 - s.rate * (s.weight_decay - coupled);
    const auto each = [&](const auto& change) {
      for_lanes<kPortableRun>(count, [&](int i) {
        const T gradient = sign * runs[1][i] + (coupled != 0 ? coupled * runs[0][i] : 0);
        runs[0][i] = runs[0][i] * kept - change(gradient, runs[2][i], runs[3][i], runs[4][i]);
      });
    };
    if (options.method == Method::sgd) {
      const T momentum = 1 - s.forgetting[0];
      each([&, first = options.first, nesterov = options.nesterov](T g, T& velocity, T&, T&) {
        velocity = first ? g : momentum * velocity + (1 - s.dampening) * g;
        return s.rate * (nesterov ? g + momentum * velocity : velocity);
      });
    } else if (options.method == Method::adagrad) {
      const T rate = s.rate / (1 + (step - 1) * s.rate_decay);
      each(
          [&](T g, T& squares, T&, T&) { return rate * g / (sqrt(squares += g * g) + s.epsilon); });
    } else {
      const T rate = s.rate / corrections[0];
      each([&, correction = corrections[1]](T g, T& mean, T& square, T& largest) {
        mean += s.forgetting[0] * (g - mean);
        square += s.forgetting[1] * (g * g - square);
        largest = Maximum::at(largest, square);  // From a constant 0, without AMSGrad.
        return rate * mean / (sqrt(largest) / correction + s.epsilon);
      });
    }
  }
};

}  // namespace smalt::tensor
