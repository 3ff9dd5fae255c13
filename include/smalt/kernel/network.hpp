// A model as a kernel's member. See docs/networks-in-kernels.md.
#pragma once

#include "smalt/kernel/rows.hpp"

namespace smalt {

namespace detail {

// What each launch is told of a model. All else is compiled into the kernel, as the model's "plan".
struct NetworkData {
  View<const float> parameters;
  View<const u8> packed;        // The MLP's, in a tuned evaluator's own format.
  View<const i32> level_limit;  // One value.
  i32 plan = 0;                 // Its number among the kernel's plans.
  i32 staged_at = 0;            // Where the scratchpad has a copy of `packed`, if it has one.
};

// NetworkKernel specialises it, ahead of the kernel's source, for the models that a launch is
// given. Other kernels of the same file must still compile.
template <int Inputs, int Outputs>
struct Networks {
  static Floats<Outputs> evaluate(const NetworkData& data, const Floats<Inputs>& point,
                                  bool active);
};

}  // namespace detail

template <int Inputs, int Outputs>
struct Network {
  detail::NetworkData data;

  // What model(point) gives, or zeros unless `active`. A team evaluates its points together, so all
  // its members must call, those that have finished too.
  SMALT_INLINE Floats<Outputs> operator()(const Group& group, const Floats<Inputs>& point,
                                          bool active = true, Site site = Site::here()) const {
    group.check_team(site);
    return detail::Networks<Inputs, Outputs>::evaluate(data, point, active);
  }
};

}  // namespace smalt
