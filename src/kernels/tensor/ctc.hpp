// The recursions of connectionist temporal classification (Graves et al., 2006).
#pragma once

#include "kernels/tensor/functions.hpp"

namespace smalt::tensor {

// A sample's states are its labels, with a blank before, between and after them. This gives the
// log-probability of all the paths that reach each state at each step, or that lead on from it.
template <class T>
struct CtcPaths {
  static constexpr const char* kHeader = "kernels/tensor/ctc.hpp";

  View<T> paths;           // [samples, steps, states]. At first, each state's own score.
  View<const i64> labels;  // [samples, states]
  View<const i64> sample_steps;
  View<const i64> sample_labels;
  View<T> losses;
  i64 steps;
  i64 states;
  bool backward;

  void operator()(Group& group) const {
    for (const i64 sample : group.tasks(losses.size())) {
      const i64 own_steps = sample_steps[sample];
      const i64 own_states = 2 * sample_labels[sample] + 1;
      const auto state = [&](i64 s) { return backward ? own_states - 1 - s : s; };
      const auto at = [&](i64 t, i64 s) {
        return (sample * steps + (backward ? own_steps - 1 - t : t)) * states + state(s);
      };
      // Before the first step, all paths stand at the first blank.
      const auto earlier = [&](i64 t, i64 s) -> T {
        if (s < 0 || t == 0) return s == 0 ? 0 : -infinity<T>();
        return paths[at(t - 1, s)];
      };
      for (i64 t = 0; t < own_steps; ++t) {
        for (const i64 s : group.each(own_states)) {
          const i64 label = labels[sample * states + state(s)];
          const bool skips = s > 1 && label != labels[sample * states + state(s - 2)];
          paths[at(t, s)] +=
              log_sum(earlier(t, s), earlier(t, s - 1), earlier(t, skips ? s - 2 : -1));
        }
        group.barrier();
      }
      if (group.rank() == 0) {
        losses[sample] = -log_sum(earlier(own_steps, own_states - 1),
                                  earlier(own_steps, own_states - 2), -infinity<T>());
      }
      group.barrier();
      for (const i64 i : group.each(steps * states)) {
        if (i >= own_steps * states || i % states >= own_states) {
          paths[sample * steps * states + i] = -infinity<T>();
        }
      }
    }
  }

 private:
  static T log_sum(T a, T b, T c) {
    const T largest = max(max(a, b), c);
    const T shift = largest == -infinity<T>() ? 0 : largest;
    return shift + log(exp(a - shift) + exp(b - shift) + exp(c - shift));
  }
};

}  // namespace smalt::tensor
