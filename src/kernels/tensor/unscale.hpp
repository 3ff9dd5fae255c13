// The step of loss scaling that visits every gradient.
#pragma once

#include "kernels/tensor/lanes.hpp"

namespace smalt::tensor {

// Multiplies many vectors by a factor, and notes whether any held a value that is not finite.
template <class T>
struct Unscale {
  static constexpr const char* kHeader = "kernels/tensor/unscale.hpp";
  static constexpr int kMostParts = 60;  // Intel's GPUs take 2 KiB of arguments.
  static constexpr i64 kPerTask = 4096;

  struct Part {
    Elements<T> values;
    i64 end_task;
  };

  View<const float> factor;
  View<i32> overflowed;  // The bits of a float, which becomes 1.
  int count;
  Part parts[kMostParts];

  void operator()(Group& group) const {
    const T scale = factor[0];
    int at = 0;
    int overflows = 0;
    for (const i64 task : group.tasks(parts[count - 1].end_task)) {
      while (parts[at].end_task <= task) ++at;
      const Elements<T> values = parts[at].values;
      const i64 first = (parts[at].end_task - 1 - task) * kPerTask;
      for (const i64 i : group.each(min(values.size - first, i64{kPerTask}))) {
        const T value = values.load(first + i);
        overflows |= !is_finite(value);
        values.store(first + i, value * scale);
      }
    }
    if (overflows != 0) group.atomic_max(overflowed, 0, bit_cast<i32>(1.F));
  }
};

}  // namespace smalt::tensor
