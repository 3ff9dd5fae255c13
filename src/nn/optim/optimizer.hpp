// The optimizers: parsing, state and launches.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/nn/optimizers.hpp"
#include "nn/io/config.hpp"
#include "smalt/backend/workspace.hpp"

namespace smalt::nn {

// A run of the parameters that an optimizer treats as one.
struct Segment {
  i64 first = 0;
  i64 count = 0;
  bool is_matrix = true;  // The MLP's, as against an encoding's.
};

// A trainer's arrays by name, which is all that a checkpoint needs to know of them.
class State {
 public:
  struct Array {
    std::string name;
    DType dtype;
    Buffer<u8> bytes;
  };

  // Only counts what it is asked for. Its arrays are empty, and its views must not be used.
  State() = default;
  explicit State(Queue queue) : queue_(std::move(queue)) {}

  // Zeros, which last as long as the State.
  template <class T>
  View<T> add(std::string name, i64 count) {
    bytes_ += count * i64{sizeof(T)};
    Array& array = arrays_.emplace_back(Array{std::move(name), dtype_of<T>});
    static T nowhere;
    if (!queue_) return {&nowhere, count};
    array.bytes = Buffer<u8>::zeros(*queue_, count * i64{sizeof(T)});
    return array.bytes.view().as<T>();
  }
  const std::vector<Array>& arrays() const { return arrays_; }
  i64 bytes() const { return bytes_; }

 private:
  std::optional<Queue> queue_;
  i64 bytes_ = 0;
  std::vector<Array> arrays_;
};

class Optimizer {
 public:
  virtual ~Optimizer() = default;

  virtual void step(Workspace& workspace, const Update& update) const = 0;
  // Its config's, before any schedule. Of several, the first that is not zero.
  virtual float learning_rate() const = 0;
  // Empty if inference uses the trained weights themselves.
  virtual View<const float> inference_weights() const { return {}; }
  // Told when the weights have been assigned.
  virtual void restart_from(const Queue& /*queue*/, View<const float> /*weights*/) const {}
  // Starts afresh whatever state is not finite. Only a file or a snapshot can bring any.
  virtual void mend(const Queue& /*queue*/, View<const float> /*weights*/) const {}

  // The setting, as "KEY is VALUE", that keeps it from training any weight. Empty if it trains.
  const std::string& why_idle() const { return why_idle_; }

 protected:
  // The first reason stands.
  void idle_if(bool condition, const std::string& reason) {
    if (condition && why_idle_.empty()) why_idle_ = reason;
  }

 private:
  std::string why_idle_;
};

// What an optimizer is made for. Its arrays go in `state`, with names that start with `name`.
struct OptimizerScope {
  State& state;
  std::string name;
  std::vector<Segment> segments;  // They cover its parameters, in order.

  i64 size() const { return segments.empty() ? 0 : segments.back().first + segments.back().count; }
};

std::unique_ptr<Optimizer> make_optimizer(const Config& config, const OptimizerScope& scope,
                                          std::string_view default_kind = "Adam");

std::unique_ptr<Optimizer> make_decay(const Config& config, const OptimizerScope& scope);
std::unique_ptr<Optimizer> make_wrapper(const Config& config, const OptimizerScope& scope,
                                        WrapperStep::Kind kind);
std::unique_ptr<Optimizer> make_composite(const Config& config, const OptimizerScope& scope);

// For values on the device. It waits for the queue.
bool all_finite(const Queue& queue, View<const float> values);

inline void clear(const Queue& queue, View<float> values) {
  queue.fill(values.data(), 0, values.as<u8>().size());
}

inline Update slice(const Update& update, i64 first, i64 count) {
  return {update.schedule, update.weights.slice(first, count), update.gradient.slice(first, count),
          update.sparse, std::clamp<i64>(update.zeros_from - first, 0, count)};
}

}  // namespace smalt::nn
