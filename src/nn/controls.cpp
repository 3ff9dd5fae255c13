#include "nn/controls.hpp"

#include <array>
#include <bit>
#include <limits>

#include "kernels/nn/step.hpp"
#include "nn/encoding/encoding.hpp"
#include "smalt/error.hpp"
#include "smalt/graph.hpp"

namespace smalt::nn {
namespace {

// The host's word for no limit. The device has kMaxLevels in its place.
constexpr i32 kAllLevels = -1;

}  // namespace

Controls::Controls(Queue home, float learning_rate, std::optional<int> max_level)
    : home_(std::move(home)),
      host_{std::bit_cast<i32>(learning_rate), max_level.value_or(kAllLevels)},
      device_(home_, std::array{host_[kRate].load(), max_level.value_or(kMaxLevels)}) {}

float Controls::learning_rate() const { return std::bit_cast<float>(host_[kRate].load()); }

std::optional<int> Controls::max_level() const {
  const i32 levels = host_[kLevels];
  return levels == kAllLevels ? std::nullopt : std::optional(levels);
}

void Controls::set_learning_rate(float rate) { set(kRate, std::bit_cast<i32>(rate)); }

void Controls::set_max_level(std::optional<int> levels) {
  set(kLevels, levels.value_or(kAllLevels));
}

void Controls::set(Slot slot, i32 word) {
  const i32 for_kernels = slot == kLevels && word == kAllLevels ? kMaxLevels : word;
  home_.launch(SetWord{device_.view().slice(slot, 1), for_kernels}, {.group_size = 1});
  host_[slot] = word;
  if (Recorder* recorder = Recorder::current()) {
    recorder->before_each_replay([controls = shared_from_this(), slot, word](const Queue&) {
      controls->host_[slot] = word;
    });
  }
}

float checked_learning_rate(double rate) {
  if (rate >= 0 && rate <= std::numeric_limits<float>::max()) return static_cast<float>(rate);
  throw std::invalid_argument(
      concat("learning_rate is ", rate, "; give a finite number that is not negative"));
}

}  // namespace smalt::nn
