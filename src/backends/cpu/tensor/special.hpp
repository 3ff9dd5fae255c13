// Special functions with a fixed number of terms and no branch, so that a run of them vectorises.
// The portable forms sum until they converge.
#pragma once

#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

// The sum of coefficient(k) x^k for k below Terms.
template <int Terms, class T, class Coefficient>
SMALT_INLINE T series(T x, Coefficient /*constant*/) {
  return [x]<int... K>(std::integer_sequence<int, K...>) SMALT_LOOP_BODY {
    constexpr T kCoefficients[] = {static_cast<T>(Coefficient{}(K))...};
    return tensor::polynomial(x, kCoefficients[K]...);
  }(std::make_integer_sequence<int, Terms>{});
}

// B(2k + 2), the Bernoulli number.
constexpr double even_bernoulli(int k) {
  return std::array{1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6}.at(k);
}

// The sine of pi x, but for its sign.
SMALT_INLINE double sine_of_half_turns(double x) {
  return tensor::ModerateAngle<0>::at(tensor::kPi<double> * (x - rint(x)), 0);
}

// These two reflect a negative argument, and step up from it to where Stirling's series holds.
template <class T>
SMALT_INLINE T trigamma(T x) {
  constexpr int kSteps = is_same<T, float> ? 4 : 12;
  const T start = x < 0 ? 1 - x : x;
  const T r = 1 / (start + kSteps);
  T sum = r + r * r * (T{0.5} + r * series<7>(r * r, [](int k) { return even_bernoulli(k); }));
  SMALT_UNROLL
  for (int k = kSteps - 1; k >= 0; --k) sum += 1 / ((start + k) * (start + k));
  const T cosecant = tensor::kPi<T> / static_cast<T>(sine_of_half_turns(x));
  return x < 0 ? (x == floor(x) ? infinity<T>() : cosecant * cosecant - sum) : sum;
}

SMALT_INLINE float log_gamma(float x) {
  constexpr double kLogRootTwoPi = 0.91893853320467274178;
  const double a = x < 0 ? 1. - x : x;
  const double steps = a * (a + 1) * (a + 2) * (a + 3) * (a + 4) * (a + 5);
  const double q = a + 6;
  const double r = 1 / q;
  const double stirling =
      (q - 0.5) * tensor::logarithm(q) - q + kLogRootTwoPi +
      r * series<7>(r * r, [](int k) { return even_bernoulli(k) / ((2 * k + 2) * (2 * k + 1)); });
  const double reflection = x < 0 ? tensor::kPi<double> / abs(sine_of_half_turns(x)) : 1;
  const auto size = static_cast<float>(stirling - tensor::logarithm(steps * reflection));
  const float finite = ((x == 1) | (x == 2)) ? 0 : x < 0 ? -size : size;
  return abs(x) == infinity<float>() ? abs(x) : finite;
}

// J and I of order 0 or 1, whose series differ only in the sign of x^2.
template <int Order>
struct FirstKind {
  static SMALT_INLINE float j(float x) {
    const double a = abs(x);
    const double r = 1 / a;
    constexpr double kPhase = -(2 * Order + 1) / 8.;  // In turns.
    const double far = sqrt(2 / tensor::kPi<double> * r) *
                       (hankel<0>(-r * r) * tensor::turned_sine(abs(x), kPhase + 0.25) -
                        hankel<1>(-r * r) * tensor::turned_sine(abs(x), kPhase) * r);
    return with_parity(static_cast<float>(a < kFar ? taylor(a, -a * a) : far), x);
  }

  // Times exp(-|x|).
  static SMALT_INLINE float scaled_i(float x) {
    const float a = abs(x);
    const float r = 1 / a;
    const float far =
        (hankel<0>(r * r) - hankel<1>(r * r) * r) / (sqrt(a) * sqrt(2 * tensor::kPi<float>));
    return with_parity(a < kFar ? taylor(a, a * a) * tensor::exponential(-a) : far, x);
  }

  static SMALT_INLINE float i(float x) { return scaled_i(x) * tensor::exponential(abs(x)); }

 private:
  static constexpr float kFar = 9;  // From here on, Hankel's expansion has a float's digits.

  static SMALT_INLINE float with_parity(float y, float x) {
    return Order == 0 ? y : y * copysign(1.F, x);
  }

  template <class T>
  static SMALT_INLINE T taylor(T a, T square) {
    return (Order == 0 ? 1 : a / 2) * series<19>(square / 4, [](int power) {
             double term = 1;
             for (int k = 1; k <= power; ++k) term /= k * (k + Order);
             return term;
           });
  }

  // The even or the odd terms.
  template <int Parity, class T>
  static SMALT_INLINE T hankel(T inverse_square) {
    return series<6>(inverse_square, [](int power) {
      double term = 1;
      for (int k = 1; k <= 2 * power + Parity; ++k)
        term *= (4. * Order - (2 * k - 1) * (2 * k - 1)) / (8 * k);
      return term;
    });
  }
};

// A plan for Map. Each of these functions varies only in its first input.
struct FixedSeries : tensor::Interpreted {
  // Calls use<form>() if the expression has one.
  template <class T, class Use>
  static bool with_form(const tensor::Expression& expression, const Use& use) {
    using tensor::kFunction;
    const tensor::Walk& walk = expression.walk;
    const auto is_constant = [&](int k, T value) {
      return walk.layout.formats[k].source == tensor::Source::constant &&
             tensor::constant_from<T>(walk.operands[k].start) == value;
    };
    const auto offer = [&]<T (*Form)(T)>(const tensor::Function& function, bool suits = true) {
      if (!suits || expression.function != function.number) return false;
      use.template operator()<Form>();
      return true;
    };
    bool found = offer.template operator()<trigamma<T>>(kFunction<tensor::Polygamma>,
                                                        is_constant(2, 1) && is_constant(3, 1));
    if constexpr (is_same<T, float>) {
      found =
          found || offer.template operator()<log_gamma>(kFunction<tensor::LogGamma>) ||
          offer.template operator()<FirstKind<0>::i>(kFunction<tensor::BesselI0>) ||
          offer.template operator()<FirstKind<1>::i>(kFunction<tensor::BesselI1>) ||
          offer.template operator()<FirstKind<0>::scaled_i>(kFunction<tensor::ScaledBesselI0>) ||
          offer.template operator()<FirstKind<1>::scaled_i>(kFunction<tensor::ScaledBesselI1>) ||
          offer.template operator()<FirstKind<0>::j>(kFunction<tensor::BesselJ>,
                                                     is_constant(2, 0)) ||
          offer.template operator()<FirstKind<1>::j>(kFunction<tensor::BesselJ>, is_constant(2, 1));
    }
    return found;
  }

  template <class T>
  static void evaluate(const tensor::Expression& expression, const tensor::Cursor& cursor,
                       int count, T (&runs)[tensor::kMaxInputs][kRun], u32 /*wanted*/) {
    load(expression.walk, cursor, count, runs, 1);
    with_form<T>(expression, [&]<T (*Form)(T)> {
      for (int i = 0; i < count; ++i) runs[0][i] = Form(runs[0][i]);
    });
  }
};

using SeriesMaps = KernelList<tensor::Map<float, FixedSeries>, tensor::Map<double, FixedSeries>>;

template <class T>
bool launch_fixed_series(const Queue& queue, const tensor::Expression& expression) {
  const tensor::Walk& walk = expression.walk;
  return FixedSeries::with_form<T>(expression, [&]<T (*)(T)> {
    queue.launch(
        tensor::Map<T, FixedSeries>{expression},
        tensor::shape_for_runs(queue, walk.runs(FixedSeries::kRun), walk.sizes[0] * walk.rows));
  });
}

}  // namespace smalt::cpu
