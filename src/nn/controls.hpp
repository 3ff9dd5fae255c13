// The settings that may change between the replays of a recorded step.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "smalt/buffer.hpp"

namespace smalt::nn {

// Each is on the device, where kernels read it, and on the host, so that asking for it never waits.
// Setting one launches a kernel on the home queue, so that does not wait either.
class Controls : public std::enable_shared_from_this<Controls> {
 public:
  Controls(Queue home, float learning_rate, std::optional<int> max_level = std::nullopt);

  float learning_rate() const;
  std::optional<int> max_level() const;
  // The values must have been checked.
  void set_learning_rate(float rate);
  void set_max_level(std::optional<int> levels);

  // Each has one value.
  View<const float> rate() const { return device_.view().slice(kRate, 1).as<const float>(); }
  View<const i32> level_limit() const { return device_.view().slice(kLevels, 1); }

 private:
  enum Slot : u8 { kRate, kLevels, kSlots };

  void set(Slot slot, i32 word);

  Queue home_;
  std::atomic<i32> host_[kSlots];
  Buffer<i32> device_;
};

// Throws unless it is finite and not negative.
float checked_learning_rate(double rate);

}  // namespace smalt::nn
