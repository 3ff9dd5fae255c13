// Bessel functions and the Airy function. T is float or double.
#pragma once

#include "kernels/tensor/elementary.hpp"

namespace smalt::tensor {

// Hankel's expansion of J for a large argument, at this phase. Y's phase is pi / 2 less.
template <class T>
T hankel_expansion(T order, T x, T phase) {
  T sums[2] = {1, 0};  // P and Q.
  T term = 1;
  for (int k = 1; k < 2 * x && abs(term) > kEpsilon<T>; ++k) {
    term *= (4 * order * order - (2 * k - 1) * (2 * k - 1)) / (8 * k * x) * (k % 2 == 0 ? -1 : 1);
    sums[k % 2] += term;
  }
  // Subtracting the phase first would lose a large argument's digits.
  const T along = cos(x) * cos(phase) + sin(x) * sin(phase);
  const T across = sin(x) * cos(phase) - cos(x) * sin(phase);
  return sqrt(2 / (kPi<T> * x)) * (sums[0] * along - sums[1] * across);
}

// J or Y, of order 0 or 1, for x >= 0. Miller's recurrence gives all the J of a small argument, and
// Neumann's series gives Y from those.
template <class T>
T bessel(int order, bool second_kind, T x) {
  if (!(x < (is_same<T, float> ? 9 : 19))) {
    return hankel_expansion<T>(order, x, kPi<T> / 4 * (1 + 2 * (order + second_kind)));
  }
  if (x == 0) return second_kind ? -infinity<T>() : 1 - order;
  T even = 1;  // J(2k), and then J(2k + 1), to a common factor.
  T odd = x / 2;
  T norm = 0;
  T series = 0;
  const int highest = static_cast<int>(is_same<T, float> ? 4 + x : 9 + x);
  for (int k = x < kEpsilon<T> ? 0 : highest; k > 0; --k) {
    if (k == highest) odd = 0;
    const T lower = 4 * k / x * even - odd;
    norm += 2 * even;
    series += (order == 0 ? -2 * even : lower - odd) / (k % 2 == 0 ? k : -k);
    const T next = (4 * k - 2) / x * lower - even;
    const T scale = abs(next) > 1 ? 1 / abs(next) : 1;
    even = next * scale;
    odd = lower * scale;
    norm *= scale;
    series *= scale;
  }
  const T first_kind = order == 0 ? even : odd;
  if (!second_kind) return first_kind / (norm + even);
  const T factor = log(x) - kLn2<T> + static_cast<T>(0.57721566490153286061);
  return 2 / kPi<T> * (factor * first_kind + series - (order == 0 ? 0 : even / x)) / (norm + even);
}

// exp(x) K(x), for an order up to 1: the trapezoidal rule on the integral of
// exp(-x (cosh t - 1)) cosh(order t), which converges exponentially.
template <class T>
T scaled_bessel_k(T order, T x) {
  if (!(x > 0)) return x == 0 ? infinity<T>() : not_a_number<T>();
  if (x == infinity<T>()) return 0;
  const T step = is_same<T, float> ? 1 / sqrt(x + 6) : 1 / sqrt(2 * x + 20);
  const T half_sinh = math::sinh(step / 2);
  const T half_cosh = math::cosh(step / 2);
  const T growth = exp(order * step);
  T sinh_of_half = 0;  // Of t / 2.
  T cosh_of_half = 1;
  T power = 1;
  T sum = 0.5F;
  for (T term = 1; term > sum * kEpsilon<T> && is_finite(sum); sum += term) {
    const T next = sinh_of_half * half_cosh + cosh_of_half * half_sinh;
    cosh_of_half = cosh_of_half * half_cosh + sinh_of_half * half_sinh;
    sinh_of_half = next;
    power *= growth;
    term = exp(-2 * x * next * next) * (power + 1 / power) / 2;
  }
  return is_nan(sum) ? infinity<T>() : sum * step;
}

template <class T>
T airy(T x) {
  const T zeta = 2 * abs(x) * sqrt(abs(x)) / 3;
  if (!is_finite(x)) return not_a_number<T>();
  if (x > 1) return sqrt(x / 3) / kPi<T> * exp(-zeta) * scaled_bessel_k(T{1} / 3, zeta);
  if (x < (is_same<T, float> ? -4.5F : -7)) {
    return sqrt(-x / 3) * hankel_expansion(T{1} / 3, zeta, kPi<T> / 4);
  }
  T even = static_cast<T>(0.35502805388781723926);  // Ai(0), and then x Ai'(0).
  T odd = x * static_cast<T>(-0.25881940379280679841);
  T sum = even + odd;
  for (int k = 3; abs(even) + abs(odd) > kEpsilon<T> / 8; k += 3) {
    even *= x * x * x / (k * (k - 1));
    odd *= x * x * x / (k * (k + 1));
    sum += even + odd;
  }
  return sum;
}

}  // namespace smalt::tensor
