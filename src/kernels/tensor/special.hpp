// Special functions, from their series, recurrences and continued fractions. T is float or double.
#pragma once

#include "kernels/tensor/elementary.hpp"

namespace smalt::tensor {

// The Bernoulli number B(2k) over 2k, for k from 1 to 7.
template <class T>
SMALT_INLINE T bernoulli_ratio(int k) {
  const T ratios[] = {T{1} / 12,  T{-1} / 120,     T{1} / 252, T{-1} / 240,
                      T{1} / 132, T{-691} / 32760, T{1} / 12};
  return ratios[k - 1];
}

template <class T>
T digamma(T x) {
  if (x == 0) return copysign(infinity<T>(), -x);
  T sum = 0;
  if (x < 0) {
    if (x == floor(x)) return not_a_number<T>();
    sum = -kPi<T> / math::tan(kPi<T> * (x - rint(x)));
    x = 1 - x;
  }
  for (; x < 12; x += 1) sum -= 1 / x;
  T series = 0;
  for (int k = 7; k > 0; --k) series = (series + bernoulli_ratio<T>(k)) / (x * x);
  return sum + log(x) - 1 / (2 * x) - series;
}

// The sum of (q + k)^-s over k >= 0, by the Euler-Maclaurin formula.
template <class T>
T hurwitz_zeta(T s, T q) {
  constexpr T kLowest = -(1 << 20);  // Bounds the loop.
  if (s == 1 || (s > 1 && q <= 0 && q == floor(q))) return infinity<T>();
  if (!(s > 1) || !(q > kLowest) || (q < 0 && s != floor(s))) return not_a_number<T>();
  T sum = 0;
  for (int terms = 0; terms < 12 || q < 16; ++terms, q += 1) sum += pow(q, -s);
  const T last = pow(q, -s);
  if (last == 0) return sum;
  sum += last * (q / (s - 1) + T{0.5F});
  T term = last * s / q;
  for (int k = 1; k <= 7; ++k) {
    sum += term * bernoulli_ratio<T>(k);
    term *= (s + 2 * k - 1) * (s + 2 * k) / (q * q * (2 * k) * (2 * k + 1));
  }
  return sum;
}

// exp(x^2) erfc(x).
template <class T>
T scaled_erfc(T x) {
  if (x < 4) return exp(x * x) * math::erfc(x);
  T fraction = x;
  for (int k = 28; k > 0; --k) fraction = x + k / (2 * fraction);
  return 1 / (kRootPi<T> * fraction);
}

// The polynomials of this and of inverse_erf are Chebyshev interpolants.
template <class T>
SMALT_INLINE T complementary_erf(T x) {
  if constexpr (kOwnSeries<T>) {
    const T size = min(abs(x), 10.5F);
    const T t = 2 / (2 + size);
    const T scaled = t * polynomial(t - 0.5F, 0.510791361F, 0.687160969F, 0.55894506F, 0.145739824F,
                                    -0.172095284F, -0.102855153F, 0.0982244834F, 0.0451907739F,
                                    -0.0708666146F, 0.0172096286F);
    const T square = size * size;
    const auto lost = static_cast<T>(double{size} * size - square);
    const T tail = exponential(-square) * (scaled - scaled * lost);
    return x < 0 ? 2 - tail : x == 0 ? 1 : tail;
  } else {
    return math::erfc(x);
  }
}

template <class T>
T inverse_erf_by_newton(T x, T rest) {
  if (rest <= 0) return rest == 0 ? infinity<T>() : not_a_number<T>();
  const bool central = x < T{0.5F};
  T y = central ? x * kRootPi<T> / 2 : sqrt(-log(rest * (1 + x)));
  for (int newton_step = 0; newton_step < 6; ++newton_step) {
    const T scaled = scaled_erfc(y);
    const T miss = central ? (x - erf(y)) * exp(y * y) : (log(scaled) - y * y - log(rest)) * scaled;
    y += miss * kRootPi<T> / 2;
  }
  return y;
}

// The y >= 0 with erf(y) = x. `rest` is 1 - x, which a caller may know more exactly.
template <class T>
SMALT_INLINE T inverse_erf(T x, T rest) {
  if constexpr (kOwnSeries<T>) {
    const T w = -logarithm(rest * (1 + x));
    const T central =
        x * polynomial(w - 2.5F, 1.50140941F, 0.24664028F, -0.00417739293F, -0.00125272642F,
                       0.000218349393F, -4.9724199e-06F, -3.46398519e-06F, 4.68131361e-07F,
                       2.33359678e-08F, -8.93192631e-09F);
    const T root = sqrt(max(w, 5.F));
    const T tail =
        root * polynomial(1 / root - 0.25F, 0.959945858F, -0.198198676F, 0.0802333504F,
                          0.554854274F, -0.870937109F, 0.726615608F, -3.67663956F, 5.49881887F);
    return w < 5 ? central : tail;
  } else {
    return inverse_erf_by_newton(x, rest);
  }
}

// exp(-|x|) times the modified Bessel function I of order 0 or 1.
template <class T>
T scaled_bessel_i(int order, T x) {
  const T a = abs(x);
  T term = 1;
  T sum = 1;
  if (a < 20) {
    for (int k = 1; term > sum * kEpsilon<T>; ++k) sum += term *= a * a / (4 * k * (k + order));
    sum *= exp(-a) * (order == 0 ? 1 : a / 2);
  } else {
    for (int k = 1; k < 30; ++k)
      sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * a);
    sum /= sqrt(2 * kPi<T> * a);
  }
  return order == 0 ? sum : copysign(sum, x);
}

// x - log(1 + x), without cancellation.
template <class T>
T excess_over_log1p(T x) {
  if (abs(x) > T{0.125F}) return x - log1p(x);
  T series = 0;
  for (int k = 20; k >= 2; --k) series = T{1} / k - x * series;
  return x * x * series;
}

// x^a exp(-x) / Gamma(a). For a large `a`, Stirling's series keeps large terms from cancelling.
template <class T>
T gamma_density(T a, T x) {
  if (a < 20 || x < a / 2) return exp(a * log(x) - x - math::lgamma(a));
  T series = 0;
  for (int k = 7; k > 0; --k) series = series / (a * a) + bernoulli_ratio<T>(k) / (2 * k - 1);
  return sqrt(a / (2 * kPi<T>)) * exp(-a * excess_over_log1p((x - a) / a) - series / a);
}

// The regularised incomplete gamma function, or its complement.
template <class T>
T incomplete_gamma(T a, T x, bool upper) {
  constexpr int kMostTerms = 1 << 16;
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || !is_finite(a)))) return not_a_number<T>();
  if (a == 0 || !is_finite(x)) return !upper;
  if (x == 0 || !is_finite(a)) return upper;
  if (a > (is_same<T, float> ? 1 << 10 : 1 << 20)) {  // The start of Temme's uniform expansion.
    const T excess = min(excess_over_log1p((x - a) / a), T{1});  // Beyond 1, both terms vanish.
    const T eta = copysign(sqrt(2 * excess), x - a);
    const T correction =
        exp(-a * excess) / sqrt(2 * kPi<T> * a) * (T{-1} / 3 + eta * (T{1} / 12 - eta * 2 / 135));
    const T sign = upper ? 1 : -1;
    return math::erfc(sign * eta * sqrt(a / 2)) / 2 + sign * correction;
  }
  const T factor = gamma_density(a, x);
  if (x < a + 1) {
    T term = 1 / a;
    T sum = term;
    for (int k = 1; k < kMostTerms && term > sum * kEpsilon<T>; ++k) sum += term *= x / (a + k);
    return upper ? 1 - factor * sum : factor * sum;
  }
  T fraction = 0;
  for (int k = static_cast<int>(min(100 + 4 * sqrt(a), T{kMostTerms})); k > 0; --k) {
    fraction = k * (k - a) / (x + 2 * k + 1 - a - fraction);
  }
  const T complement = factor / (x + 1 - a - fraction);
  return upper ? complement : 1 - complement;
}

// Term `degree` of 1, `first`, ..., where next(k, term k, term k - 1) gives term k + 1.
template <class T, class Next>
T recurrence(T degree, T first, const Next& next) {
  constexpr T kHighest = 1 << 20;  // Bounds the loop.
  if (!(degree > -1)) return 0;
  if (degree > kHighest) return not_a_number<T>();
  T previous = 1;
  for (T k = 1; k + 1 <= degree; k += 1) {
    const T following = next(k, first, previous);
    previous = first;
    first = following;
  }
  return degree < 1 ? 1 : first;
}

}  // namespace smalt::tensor
