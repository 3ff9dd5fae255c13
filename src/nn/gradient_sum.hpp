// The gradient that a model's backward passes have added up since its last step.
#pragma once

#include <algorithm>

#include "kernels/nn/step.hpp"
#include "smalt/buffer.hpp"

namespace smalt::nn {

// Every pass adds, and FinishStep clears. So no launch depends on the calls before it, and eager
// calls and any number of recorded graphs may come in any order.
class GradientSum {
 public:
  // What the host knows of the sum. It serves only to skip work on zeros.
  struct Reach {
    i64 end = 0;      // The sum is zero from this parameter on.
    i64 lookups = 0;  // About how many of the encoding's parameters it touches, with repeats.
  };

  // `status` is the trainer's, whose verdict on the sum goes with it.
  GradientSum(const Queue& home, i64 parameters, View<i64> status)
      : parameters_(parameters),
        status_(status),
        words_(Buffer<float>::zeros(home, round_up(parameters, kQuad) + kQuad)) {}

  View<float> gradient() const { return words_.view().slice(0, parameters_); }
  // Of one value each. The loss is that of the current train_step.
  View<float> loss() const { return words_.view().slice(words_.size() - 1, 1); }
  View<i32> has_gradient() const { return words_.view().slice(words_.size() - 2, 1).as<i32>(); }

  Reach reach() const { return {is_replayed_ ? parameters_ : reach_.end, reach_.lookups}; }
  View<FinishStep::Quad> to_clear() const {
    return words_.view().slice(0, round_up(reach().end, kQuad)).as<FinishStep::Quad>();
  }

  // Whether a pass has begun and not ended, so that the sum is neither with it nor without.
  bool is_open() const { return is_open_; }

  // Runs `pass`, which adds to the sum. One that fails takes the whole sum with it.
  template <class Pass>
  void add(const Queue& queue, Reach reach, const Pass& pass) {
    recover(queue);
    is_open_ = true;
    reach_ = {std::max(reach_.end, reach.end), reach_.lookups + reach.lookups};
    try {
      pass();
    } catch (...) {
      recover(queue);
      throw;
    }
    is_open_ = false;
  }

  // Drops the sum if a pass was left open, as by a fork from another thread.
  void recover(const Queue& queue) {
    if (!is_open_) return;
    queue.fill(words_.data(), 0, words_.bytes());
    queue.fill(status_.data() + kStepRejected, 0, sizeof(i64));
    is_open_ = false;
  }

  void note_step() { reach_ = {}; }
  // From now on, passes may run that the host does not hear of.
  void note_recording() { is_replayed_ = true; }

 private:
  static constexpr i64 kQuad = sizeof(FinishStep::Quad) / sizeof(float);

  i64 parameters_;
  View<i64> status_;
  Buffer<float> words_;
  Reach reach_;
  bool is_open_ = false;
  bool is_replayed_ = false;
};

}  // namespace smalt::nn
