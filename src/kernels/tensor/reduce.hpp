// The kernel of every operator that summarises lines: folds, which store the summary, and softmax,
// normalisation and their gradients, which go on to apply it to each element.
#pragma once

#include "kernels/tensor/summaries.hpp"
#include "kernels/tensor/team.hpp"

namespace smalt::tensor {

// The comments name the inputs. Those in brackets are written, once for each line, unless they are
// constants.
enum class Statistic : u8 {
  fold,  // The function's.
  // x.
  softmax,
  masked_softmax,
  log_softmax,
  // The result's gradient, the result.
  softmax_gradient,
  log_softmax_gradient,
  // x, weight, bias, [mean], [scale], [running mean], [running variance].
  moments,  // It has no result, and stores the variance for the scale.
  normalize,
  rms_normalize,
  // x, weight, the result's gradient, mean, scale, [weight's gradient], [bias's gradient].
  parameter_gradients,  // It has no result.
  batch_gradient,       // A line has one weight.
  layer_gradient,       // This and the next store nothing but the result.
  rms_gradient,
};

constexpr bool applies_to_elements(Statistic statistic) {
  return statistic != Statistic::fold && statistic != Statistic::moments &&
         statistic != Statistic::parameter_gradients;
}

struct Reduction {
  Statistic statistic = Statistic::fold;
  Fold fold = Fold::sum;
  bool along = true;  // See Division.
};

template <class T>
struct LineSettings {
  T length = 1;  // Which a fold's floating results are divided by, too.
  T epsilon = 0;
  T momentum = 0;
};

// Tells the kernel what it does, where the arguments do. KnownReduction is the other kind.
struct AnyReduction {
  static constexpr Statistic kFirst = Statistic::fold;
  static constexpr Statistic kLast = Statistic::rms_gradient;
  static constexpr bool kOneLane = false;

  static SMALT_INLINE Reduction of(Reduction given) { return given; }
};

template <Statistic Which, Fold How, bool Along>
struct KnownReduction {
  static constexpr Statistic kFirst = Which;
  static constexpr Statistic kLast = Which;
  static constexpr bool kOneLane = Along;

  static SMALT_INLINE Reduction of(Reduction /*given*/) { return {Which, How, Along}; }
};

template <class T, class Plan = Interpreted, class Kind = AnyReduction>
struct Reduce {
  static constexpr const char* kHeader = "kernels/tensor/reduce.hpp";

  Expression expression;
  Reduction reduction;
  Division division;
  LineSettings<T> settings;

  SMALT_INLINE void operator()(Group& group) const {
    using enum Statistic;
    const Reduction known = Kind::of(reduction);
    SMALT_ROLLED
    for (const i64 task : Seat::tasks_of(group, division)) {
      const Members team(group, expression.walk, division, known.along, task);
      const auto is = [&](Statistic first, Statistic last) {
        return first <= known.statistic && known.statistic <= last;
      };
      if constexpr (Kind::kFirst == fold) {
        if (known.statistic == fold) fold_lines(team, known.fold);
      }
      if constexpr (kMayBe<softmax, log_softmax>) {
        if (is(softmax, log_softmax)) take_softmax(team, known.statistic);
      }
      if constexpr (kMayBe<softmax_gradient, log_softmax_gradient>) {
        if (is(softmax_gradient, log_softmax_gradient))
          differentiate_softmax(team, known.statistic);
      }
      if constexpr (kMayBe<moments, rms_normalize>) {
        if (is(moments, rms_normalize)) normalize_lines(team, known.statistic);
      }
      if constexpr (kMayBe<parameter_gradients, rms_gradient>) {
        if (is(parameter_gradients, rms_gradient)) differentiate_norm(team, known.statistic);
      }
    }
  }

 private:
  static constexpr int kRun = Plan::kRun;
  static constexpr int kLanes = Kind::kOneLane ? 1 : kRun;
  template <Statistic First, Statistic Last>
  static constexpr bool kMayBe = is_real<T> && Kind::kFirst <= Last && First <= Kind::kLast;

  using Members = Team<T, Plan, kLanes>;
  using Runs = T[kMaxInputs][kRun];

  // A CPU keeps its inputs from run to run. Elsewhere that would tie up registers.
  static SMALT_INLINE Runs& buffer(Runs& kept, Runs& fresh) {
    return target::Member::kSerial ? kept : fresh;
  }

  // Summarises by add(inputs, element, lane). `wanted` has a bit for each input that that reads.
  template <class Summary, class Add>
  SMALT_INLINE bool summarise(const Members& team, Summary& summary, u32 wanted,
                              const Add& add) const {
    alignas(64) Runs kept;
    Reloads reloads;
    return team.summarise(summary, [&](const Cursor& cursor, int count) {
      alignas(64) Runs fresh;
      Runs& in = buffer(kept, fresh);
      Plan::load(expression.walk, cursor, count, in, reloads.next(expression.walk, count, wanted));
      team.for_each_element(count, [&](int i, int lane) SMALT_LOOP_BODY { add(in, i, lane); });
      if constexpr (requires { summary.end_run(team); }) summary.end_run(team);
    });
  }

  // Stores value(inputs, element, lane) as each element's result.
  template <class Value>
  SMALT_INLINE void give(const Members& team, u32 wanted, const Value& value) const {
    alignas(64) Runs kept;
    Reloads reloads;
    team.for_each_run([&](const Cursor& cursor, int count) {
      alignas(64) T results[kRun];
      alignas(64) Runs fresh;
      Runs& in = buffer(kept, fresh);
      Plan::load(expression.walk, cursor, count, in, reloads.next(expression.walk, count, wanted));
      team.for_each_element(kRun == kSerialRun ? count : kRun,
                            [&](int i, int lane)
                                SMALT_LOOP_BODY { results[i] = value(in, i, lane); });
      Plan::template put<0>(expression.walk, cursor, count, results);
    });
  }

  SMALT_INLINE void fold_lines(const Members& team, Fold how) const {
    Folds<T, kLanes> summary(how);
    T* const lanes = summary.values[0];
    alignas(64) Runs kept;
    [[maybe_unused]] Reloads reloads;
    const bool whole = team.summarise(summary, [&](const Cursor& cursor, int count) {
      alignas(64) Runs fresh;
      Runs& runs = buffer(kept, fresh);
      const T* values = runs[0];
      if constexpr (!target::Member::kSerial) {
        Plan::evaluate(expression, cursor, count, runs);
      } else if (expression.is_stored_as<T>() && !expression.walk.has_gaps(1, count)) {
        values = static_cast<const T*>(expression.walk.operands[1].data) + cursor.at[1];
      } else {
        Plan::evaluate(expression, cursor, count, runs, reloads.next(expression.walk, count) | 1);
      }
      with_fold<T>(how, [&](auto combine) {
        team.for_each_element(count, [&](int i, int lane) SMALT_LOOP_BODY {
          lanes[lane] = combine(lanes[lane], values[i]);
        });
      });
    });
    if (!whole || !team.leads()) return;
    team.template put_lines<0>(
        [&](int i) { return is_real<T> ? lanes[i] / settings.length : lanes[i]; });
  }

  SMALT_INLINE void take_softmax(const Members& team, Statistic kind) const {
    Exponentials<T, kLanes> summary;
    const auto add = [&](Runs& x, int i, int lane) SMALT_LOOP_BODY { summary.add(lane, x[0][i]); };
    if (!summarise(team, summary, 1, add)) return;
    const T* const shift = summary.values[0];
    alignas(64) T last[kLanes];
    if (kind == Statistic::log_softmax) {
      team.fill(last, [&](int i) { return log(summary.total(i)); });
      return give(team, 1, [&](Runs& x, int i, int lane) SMALT_LOOP_BODY {
        return x[0][i] - shift[lane] - last[lane];
      });
    }
    const bool masked = kind == Statistic::masked_softmax;
    team.fill(last,
              [&](int i) { return masked && summary.total(i) == 0 ? 0 : 1 / summary.total(i); });
    give(team, 1, [&](Runs& x, int i, int lane) SMALT_LOOP_BODY {
      return exponential(x[0][i] - shift[lane]) * last[lane];
    });
  }

  SMALT_INLINE void differentiate_softmax(const Members& team, Statistic kind) const {
    Folds<T, kLanes> summary;
    T* const sum = summary.values[0];
    const bool logarithmic = kind == Statistic::log_softmax_gradient;
    const auto add = [&](Runs& in, int i, int lane) SMALT_LOOP_BODY {
      sum[lane] += logarithmic ? in[0][i] : in[0][i] * in[1][i];
    };
    if (!summarise(team, summary, logarithmic ? 0b01 : 0b11, add)) return;
    if (logarithmic) {
      return give(team, 0b11, [&](Runs& in, int i, int lane) SMALT_LOOP_BODY {
        return in[0][i] - exponential(in[1][i]) * sum[lane];
      });
    }
    give(team, 0b11, [&](Runs& in, int i, int lane) SMALT_LOOP_BODY {
      return in[1][i] * (in[0][i] - sum[lane]);
    });
  }

  SMALT_INLINE void normalize_lines(const Members& team, Statistic kind) const {
    alignas(64) T mean[kLanes];
    alignas(64) T variance[kLanes];
    if (kind == Statistic::rms_normalize) {
      Folds<T, kLanes> summary;
      T* const sum = summary.values[0];
      const auto add = [&](Runs& x, int i, int lane)
                           SMALT_LOOP_BODY { sum[lane] += x[0][i] * x[0][i]; };
      if (!summarise(team, summary, 1, add)) return;
      team.for_each_lane([&](int i) { mean[i] = 0; });
      team.fill(variance, [&](int i) { return sum[i] / settings.length; });
    } else {
      Moments<T, kLanes> summary;
      const auto add = [&](Runs& x, int i, int lane)
                           SMALT_LOOP_BODY { summary.add(lane, x[0][i]); };
      if (!summarise(team, summary, 1, add)) return;
      team.for_each_lane([&](int i) { mean[i] = summary.mean(i); });
      team.fill(variance, [&](int i) { return max(summary.squares(i), T{0}) / settings.length; });
    }
    alignas(64) T scale[kLanes];
    team.fill(scale, [&](int i) {
      return kind == Statistic::moments ? variance[i] : 1 / sqrt(variance[i] + settings.epsilon);
    });
    if (team.leads()) {
      team.template put_lines<4>([&](int i) { return mean[i]; });
      team.template put_lines<5>([&](int i) { return scale[i]; });
      alignas(64) Runs old;
      team.load_lines(old, 0b1100000);
      const T share = settings.momentum;
      const T unbiased = share * (settings.length / (settings.length - 1));
      team.template put_lines<6>([&](int i) { return (1 - share) * old[5][i] + share * mean[i]; });
      team.template put_lines<7>(
          [&](int i) { return (1 - share) * old[6][i] + unbiased * variance[i]; });
    }
    if (kind == Statistic::moments) return;
    give(team, 0b111, [&](Runs& in, int i, int lane) SMALT_LOOP_BODY {
      return Normalize::at(in[0][i], mean[lane], scale[lane], in[1][i], in[2][i]);
    });
  }

  // With z = (x - mean) * scale and h = g * weight, x's is scale * (h - mean(h) - z * mean(h * z)).
  // Where a line has one weight, it is left out of the two sums, which are then the parameters'.
  SMALT_INLINE void differentiate_norm(const Members& team, Statistic kind) const {
    const bool one_weight = kind <= Statistic::batch_gradient;
    const auto normalized = [](Runs& in, int i) { return (in[0][i] - in[3][i]) * in[4][i]; };
    const auto weighted = [&](Runs& in, int i) { return in[2][i] * (one_weight ? 1 : in[1][i]); };
    Folds<T, kLanes, 2> summary;
    T* const shift = summary.values[0];
    T* const tilt = summary.values[1];
    const auto add = [&](Runs& in, int i, int lane) SMALT_LOOP_BODY {
      shift[lane] += weighted(in, i);
      tilt[lane] = multiply_add(weighted(in, i), normalized(in, i), tilt[lane]);
    };
    if (!summarise(team, summary, 0b11111, add)) return;
    if (team.leads()) {
      team.template put_lines<6>([&](int i) { return tilt[i]; });
      team.template put_lines<7>([&](int i) { return shift[i]; });
    }
    if (kind == Statistic::parameter_gradients) return;
    const bool centred = kind != Statistic::rms_gradient;
    team.fill(summary.values[0], [&](int i) { return centred ? shift[i] / settings.length : 0; });
    team.fill(summary.values[1], [&](int i) { return tilt[i] / settings.length; });
    give(team, 0b11111, [&](Runs& in, int i, int lane) SMALT_LOOP_BODY {
      const T scale = in[4][i] * (one_weight ? in[1][i] : 1);
      return scale * (weighted(in, i) - shift[lane] - normalized(in, i) * tilt[lane]);
    });
  }
};

}  // namespace smalt::tensor
