// From partial sums to a gradient that is known to be finite. The count of steps lives on the
// device, so that the host need not wait to learn whether one was skipped.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::nn {

// The slots of a trainer's status array.
enum StatusSlot : u8 { kStepsDone, kStepsSkipped, kStepRejected, kStatusSlots };

SMALT_INLINE void reject_step(const Group& group, View<i64> status) {
  if (!status.empty()) group.atomic_max(status, kStepRejected, 1);
}

// gradient = scale * the sum of the partials, or +=; the same for the loss, which follows the
// gradient in each. The order of the sum depends on `count` alone.
struct SumPartials {
  static constexpr const char* kHeader = "kernels/nn/step.hpp";
  static constexpr int kLanes = 8;  // Independent sums, which hide the latency of memory.
  static constexpr int kColumns = 32;
  static constexpr i64 kScratchBytes = sizeof(float) * kLanes * kColumns;

  View<const float> partials;
  int count;
  i64 stride;  // A multiple of 16.
  float scale;
  bool accumulate;
  View<float> gradient;
  View<float> loss;  // Optional, as is the status.
  View<i64> status;

  void operator()(Group& group) const {
    constexpr int kRun = target::Member::kSerial ? 16 : 1;
    constexpr int kBurst = target::Member::kSerial ? 1 : 9;  // Loads in flight.
    const View<float> lanes = group.scratch<float>(kLanes * kColumns);
    const i64 length = gradient.size() + loss.size();
    for (const i64 task : group.tasks(ceil_div(length, kColumns))) {
      const i64 first = task * kColumns;
      for (const int cell : group.each(kLanes * kColumns / kRun)) {
        const i64 column = first + cell * kRun % kColumns;
        float sums[kRun] = {};
        for (int p = cell * kRun / kColumns; p < count && column < length; p += kLanes * kBurst) {
          SMALT_UNROLL
          for (int next = 0; next < kLanes * kBurst; next += kLanes) {
            for (int i = 0; i < kRun; ++i) {
              sums[i] += p + next < count ? partials[(p + next) * stride + column + i] : 0.F;
            }
          }
        }
        for (int i = 0; i < kRun; ++i) lanes[cell * kRun + i] = sums[i];
      }
      group.barrier();
      for (const i64 column : group.each(min(length - first, i64{kColumns}))) {
        float total = 0;
        for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane * kColumns + column];
        const bool is_loss = first + column == gradient.size();
        const View<float> result = is_loss ? loss : gradient.slice(first + column, 1);
        total = accumulate ? total * scale + result[0] : total * scale;
        result[0] = total;
        if (!is_finite(total)) reject_step(group, status);
      }
      group.barrier();
    }
  }
};

struct FinishStep {
  static constexpr const char* kHeader = "kernels/nn/step.hpp";

  View<i64> status;

  void operator()(Group& group) const {
    if (group.rank() != 0) return;
    const i64 rejected = status[kStepRejected];
    status[rejected != 0 ? kStepsSkipped : kStepsDone] += 1;
    status[kStepRejected] = 0;
  }
};

}  // namespace smalt::nn
