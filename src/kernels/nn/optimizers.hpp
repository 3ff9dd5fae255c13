// The optimizers' updates. Each does nothing on a step that was rejected, and stores only
// finite values on any other.
#pragma once

#include "kernels/nn/step.hpp"

namespace smalt::nn {

// When an optimizer runs and at what rate, worked out from the trainer's count of steps.
struct Schedule {
  static constexpr int kMaxDecays = 6;

  struct Decay {
    float base;
    i64 start;
    i64 interval;
    i64 end;
    i64 period;
  };

  View<const i64> status;
  View<const float> learning_rate;  // The model's, which its caller may change.
  float configured_rate = 0;        // What that started as.
  View<const i32> has_gradient;     // Empty if there is sure to be one.
  i64 period = 1;                   // It runs on every period-th step.
  int decay_count = 0;
  Decay decays[kMaxDecays] = {};

  SMALT_INLINE bool due() const {
    if (!has_gradient.empty() && has_gradient[0] == 0) return false;
    return status[kStepRejected] == 0 && (period == 1 || (status[kStepsDone] + 1) % period == 0);
  }
  // How many times it has run before.
  i64 steps() const { return status[kStepsDone] / period; }

  // Now, for an optimizer whose config says `own`. A Composite's parts keep their proportions.
  float rate(float own, float multiplier = 1) const {
    const float base = learning_rate[0];
    const float scaled = own == configured_rate ? base : own * (base / configured_rate);
    return scaled * multiplier * decay_factor();
  }

  float decay_factor() const {
    float factor = 1;
    for (int i = 0; i < decay_count; ++i) {
      const Decay& decay = decays[i];
      const i64 elapsed = min(status[kStepsDone] / decay.period, decay.end) - decay.start;
      const i64 times = elapsed < 0 ? 0 : elapsed / decay.interval + 1;
      factor *= pow(decay.base, static_cast<float>(times));
    }
    return factor;
  }
};

struct Update {
  Schedule schedule;
  View<float> weights;
  View<const float> gradient;
  bool sparse = false;  // Most of the gradient is likely to be zero. Only speed depends on this.
  i64 zeros_from = 0;   // The gradient is zero from this index on, which may be past its end.
};

struct WeightDecay {
  float relative = 0;
  float absolute = 0;

  SMALT_INLINE float operator()(float weight, float rate) const {
    return (1 - rate * relative) * weight - copysign(rate * absolute, weight);
  }
};

// Unlike ?:, the compiler does not turn this back into a branch.
SMALT_INLINE float select(bool condition, float if_true, float if_false) {
  const u32 mask = condition ? ~0U : 0U;
  return bit_cast<float>((bit_cast<u32>(if_true) & mask) | (bit_cast<u32>(if_false) & ~mask));
}

inline constexpr float kLargestFloat = 0x1.fffffep127F;
// Gradients are clipped to this, so that their squares are finite.
inline constexpr float kHugeGradient = 0x1p63F;

// A clamp that NaN does not pass.
SMALT_INLINE float saturate(float value, float limit = kLargestFloat) {
  return min(limit, max(-limit, value));
}

// 1 - e^x for x <= 0. Unlike the library's expm1, it vectorises.
SMALT_INLINE float one_minus_exp(float x) {
  x = select(x < -20, -20, x);
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): it is not negative, and either neighbour serves.
  const int halvings = static_cast<int>(x * -1.44269504F + 0.5F);
  const float r = x + static_cast<float>(halvings) * 0.693147181F;
  const float tail = 1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)));
  const float expm1_r = r + r * r * (0.5F + r * (1.F / 6 + r * tail));
  const auto power = bit_cast<float>((127 - halvings) << 23);
  return (1 - power) - power * expm1_r;
}

struct SgdStep {
  static constexpr const char* kHeader = "kernels/nn/optimizers.hpp";

  Update update;
  float learning_rate;
  float l2;

  void operator()(Group& group) const {
    if (!update.schedule.due()) return;
    const float rate = update.schedule.rate(learning_rate);
    for (const i64 i : group.items(update.weights.size())) {
      const float weight = update.weights[i];
      update.weights[i] = saturate(weight - rate * (update.gradient[i] + l2 * weight));
    }
  }
};

// A gradient too large to square is clipped for its own step and left out of the moments, where it
// would hold its weight still long after.
struct AdamStep {
  static constexpr const char* kHeader = "kernels/nn/optimizers.hpp";

  Update update;
  View<float> first_moments;
  View<float> second_moments;
  View<u32> counts;  // Each parameter has its own, since a grid's are often left out of a step.
  float learning_rate;
  float rate_multiplier;
  float beta1;
  float beta2;
  float log_beta1;
  float log_beta2;
  float epsilon;  // Positive.
  float l2;
  WeightDecay decay;
  float gradient_limit;  // At most kHugeGradient.
  float weight_limit;    // Finite.
  bool adabound;
  bool skip_zero_gradients;

  // A CPU's loop vectorises only if it has no branch, and a GPU's loads would wait for one. So
  // unless most are left out, the old values are put back.
  void operator()(Group& group) const {
    const float base_rate = update.schedule.rate(learning_rate, rate_multiplier);
    if (!update.schedule.due()) return;
    if constexpr (!target::Member::kSerial) {
      if (update.sparse) return run<true>(group, base_rate);
    }
    run<false>(group, base_rate);
  }

 private:
  template <bool Branches>
  SMALT_INLINE void run(Group& group, float base_rate) const {
    float lowest = 0;
    auto highest = infinity<float>();
    if (adabound) {
      const float progress = (1 - beta2) * static_cast<float>(update.schedule.steps() + 1);
      lowest = 0.1F - 0.1F / (progress + 1);
      highest = 0.1F + 0.1F / progress;
    }
    const float skipped = skip_zero_gradients ? 0 : -1;
    for (const i64 i : group.items(update.weights.size())) {
      const bool moves = abs(update.gradient[i]) != skipped;
      if (Branches && !moves) continue;
      const float weight = update.weights[i];
      const float old_mean = first_moments[i];
      const float old_square = second_moments[i];
      const u32 count = counts[i];
      const float gradient = saturate(update.gradient[i] + l2 * weight, gradient_limit);
      const float mean = beta1 * old_mean + (1 - beta1) * gradient;
      const float square = beta2 * old_square + (1 - beta2) * gradient * gradient;
      const float steps = static_cast<float>(count) + 1;
      const float rate =
          base_rate * sqrt(one_minus_exp(steps * log_beta2)) / one_minus_exp(steps * log_beta1);
      const float effective = clamp(rate / (sqrt(square) + epsilon), lowest, highest);
      const float moved = saturate(decay(weight, rate) - effective * mean, weight_limit);
      const bool remembers = (u32{moves} & u32{abs(gradient) < kHugeGradient}) != 0;
      first_moments[i] = select(remembers, mean, old_mean);
      second_moments[i] = select(remembers, square, old_square);
      counts[i] = count + u32{remembers};
      update.weights[i] = select(moves, moved, weight);
    }
  }
};

// Each group writes the sum of squares of its part of the gradient.
struct SumSquares {
  static constexpr const char* kHeader = "kernels/nn/optimizers.hpp";

  View<const float> gradient;
  View<float> sums;

  void operator()(Group& group) const {
    float total = 0;
    for (const i64 i : group.items(gradient.size())) total += gradient[i] * gradient[i];
    total = group.sum(total);
    if (group.rank() == 0) sums[group.index()] = total;
  }
};

// For one matrix. Its second moment has two slots, which steps read and write in turn. As in
// Adam, a huge gradient is left out of it.
struct NovogradStep {
  static constexpr const char* kHeader = "kernels/nn/optimizers.hpp";

  Update update;
  View<const float> squares;
  View<float> first_moments;
  View<float> second_moment;
  float learning_rate;
  float beta1;
  float beta2;
  float epsilon;  // Positive.
  WeightDecay decay;

  void operator()(Group& group) const {
    if (!update.schedule.due()) return;
    const i64 steps = update.schedule.steps();
    const float keep1 = steps == 0 ? 0 : beta1;
    float total = 0;
    for (i64 i = 0; i < squares.size(); ++i) total += squares[i];
    constexpr float kHugeTotal = kHugeGradient * kHugeGradient;
    const bool huge = total >= kHugeTotal;
    const float old = second_moment[steps % 2];
    const float keep2 = huge || old == 0 ? 0 : beta2;
    const float square = keep2 * old + (1 - keep2) * saturate(total, kHugeTotal);
    if (group.index() == 0 && group.rank() == 0) {
      second_moment[(steps + 1) % 2] = huge ? old : square;
    }
    const float rate = update.schedule.rate(learning_rate);
    const float share = (1 - keep1) / (sqrt(square) + epsilon);
    for (const i64 i : group.items(update.weights.size())) {
      const float gradient = saturate(update.gradient[i], kHugeGradient);
      const float mean = saturate(keep1 * first_moments[i] + share * gradient);
      first_moments[i] = mean;
      update.weights[i] = saturate(decay(update.weights[i], rate) - rate * mean);
    }
  }
};

// The work of the optimizers that wrap another. Each keeps one value for every parameter.
struct WrapperStep {
  static constexpr const char* kHeader = "kernels/nn/optimizers.hpp";
  enum class Kind : u8 { copy, fill_window, moving_average, window_average, batch, lookahead };

  Kind kind;
  Update update;
  View<float> kept;
  View<float> history;  // A window's `length` weight vectors, then their sum.
  float blend = 0;
  i64 length = 1;

  void operator()(Group& group) const {
    if (kind == Kind::fill_window) return fill_window(group);
    if (!update.schedule.due()) return;
    const i64 steps = update.schedule.steps();
    const i64 phase = steps % length;
    const i64 size = kept.size();
    const float share =
        kind == Kind::moving_average
            ? one_minus_exp(log(blend)) / one_minus_exp(log(blend) * static_cast<float>(steps + 1))
            : 1 / static_cast<float>(length);
    for (const i64 i : group.items(size)) {
      const float weight = update.weights[i];
      const float old = kept[i];
      if (kind == Kind::copy) {
        kept[i] = weight;
      } else if (kind == Kind::moving_average) {
        kept[i] = saturate(old * (1 - share) + weight * share);
      } else if (kind == Kind::window_average) {
        const float sum =
            saturate(history[length * size + i] + (weight - history[phase * size + i]));
        history[length * size + i] = sum;
        history[phase * size + i] = weight;
        kept[i] = sum * share;
      } else if (kind == Kind::batch) {
        kept[i] = saturate((phase == 0 ? 0 : old) + update.gradient[i] * share);
      } else if (phase == 0) {
        const float slow = saturate((1 - blend) * old + blend * weight);
        kept[i] = slow;
        update.weights[i] = slow;
      }
    }
  }

 private:
  // As if the weights had always been the kept ones.
  void fill_window(Group& group) const {
    const i64 size = kept.size();
    for (i64 row = 0; row <= length; ++row) {
      const float times = row < length ? 1 : static_cast<float>(length);
      for (const i64 i : group.items(size)) history[row * size + i] = saturate(times * kept[i]);
    }
  }
};

}  // namespace smalt::nn
