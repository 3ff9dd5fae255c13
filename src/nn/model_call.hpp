// One call on a smalt::Model: its arrays, its queue and its launches.
#pragma once

#include <list>

#include "nn/trainer.hpp"

namespace smalt::nn {

// It holds the model's lock while it lives, and runs on the queue of the first array that is on the
// device. Making one checks the arrays, and changes nothing that the caller could see.
class ModelCall {
 public:
  // Each call has some of them.
  struct Arguments {
    std::optional<ArrayRef> x, y, weights, dy, out, dx;
    std::optional<Queue> queue;
    bool trains = false;
  };

  ModelCall(Trainer& trainer, const Arguments& arguments);

  void forward(View<const float> parameters);
  void backward();
  std::vector<float> gradients();
  // These two tell whether to call StallWatch::report, once this call has ended.
  bool train_step(View<float> loss);
  bool step();

 private:
  Matrix stage(const std::optional<ArrayRef>& array, std::string_view what);
  Inputs inputs(View<const float> parameters) const;
  GradientSum::Reach reach() const;
  Gradients into_the_sum() const;
  void differentiate_loss(const Gradients& gradients, View<float> loss);
  void launch_update(View<float> loss);
  void rehearse_the_rest();

  Trainer& trainer_;
  std::scoped_lock<detail::CallMutex> lock_;
  Workspace workspace_;
  std::list<QueueVisit> visits_;
  std::list<StagedArray> staged_;
  std::optional<StagedArray> result_;  // `out` or `dx`.
  Batch batch_;                        // With `dy` as the target, if that is what was given.
  bool is_recorded_;
  int max_level_;
};

}  // namespace smalt::nn
