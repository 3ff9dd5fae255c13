// The elementary functions of a complex number, with the branch cuts of C's <complex.h>: the sign
// of a zero part chooses the side of a cut.
#pragma once

#include "kernels/tensor/complex.hpp"

namespace smalt::tensor::elementary {

template <class T>
Complex<T> times_i(Complex<T> z) {
  return {-z.im, z.re};
}

template <class T>
Complex<T> over_i(Complex<T> z) {
  return {z.im, -z.re};
}

// A zero factor wins over an infinite one, so that the real axis stays real.
template <class T>
SMALT_INLINE T scaled(T size, T factor) {
  return factor == 0 ? factor * smalt::copysign(T{1}, size) : size * factor;
}

template <class T>
SMALT_INLINE Complex<T> exp(Complex<T> z) {
  const T size = exponential(z.re);
  return {size * cosine(z.im), scaled(size, sine(z.im))};
}

template <class T>
Complex<T> expm1(Complex<T> z) {
  const T half_sine = smalt::sin(z.im / 2);
  return {smalt::expm1(z.re) * smalt::cos(z.im) - 2 * half_sine * half_sine,
          scaled(smalt::exp(z.re), smalt::sin(z.im))};
}

template <class T>
Complex<T> log(Complex<T> z) {
  return {smalt::log(modulus(z)), smalt::atan2(z.im, z.re)};
}

template <class T>
Complex<T> log1p(Complex<T> z) {
  const Complex<T> sum{1 + z.re, z.im};
  if (!(taxicab_size(z) < T{1} / 2)) return log(sum);
  return {smalt::log1p(z.re * (2 + z.re) + z.im * z.im) / 2, smalt::atan2(sum.im, sum.re)};
}

template <class T>
Complex<T> sqrt(Complex<T> z) {
  if (smalt::abs(z.im) == infinity<T>()) return {infinity<T>(), z.im};
  const T larger = smalt::sqrt(smalt::abs(z.re) / 2 + modulus(z / T{2}));
  if (larger == 0) return {0, z.im};
  const T smaller = smalt::abs(z.im) / (2 * larger);
  return {z.re < 0 ? smaller : larger, smalt::copysign(z.re < 0 ? larger : smaller, z.im)};
}

template <class T>
Complex<T> pow(Complex<T> base, Complex<T> exponent) {
  if (exponent == T{0}) return T{1};
  if (base == T{0} && exponent.re > 0) return T{0};
  // Small whole powers are exact products.
  if (const T whole = exponent.re;
      exponent.im == 0 && smalt::abs(whole) <= 8 && whole == smalt::trunc(whole)) {
    Complex<T> power = base;
    for (int more = 1; more < static_cast<int>(smalt::abs(whole)); ++more) power = power * base;
    return whole < 0 ? Complex<T>{1} / power : power;
  }
  return exp(exponent * log(base));
}

template <class T>
Complex<T> sinh(Complex<T> z) {
  return {smalt::sinh(z.re) * smalt::cos(z.im), scaled(smalt::cosh(z.re), smalt::sin(z.im))};
}

template <class T>
Complex<T> cosh(Complex<T> z) {
  return {smalt::cosh(z.re) * smalt::cos(z.im), scaled(smalt::sinh(z.re), smalt::sin(z.im))};
}

// Divided through by cosh(re)^2, which would overflow long before the result nears 1.
template <class T>
Complex<T> tanh(Complex<T> z) {
  const T tangent = smalt::tanh(z.re);
  const T cosine = smalt::cos(z.im) / smalt::cosh(z.re);
  return Complex<T>{tangent, cosine * smalt::sin(z.im) / smalt::cosh(z.re)} /
         (tangent * tangent + cosine * cosine);
}

// The inverse functions follow Kahan's "Branch cuts for complex elementary functions" (1987).
template <class T>
Complex<T> asin(Complex<T> z) {
  const Complex<T> below = sqrt(Complex<T>{1 - z.re, -z.im});
  const Complex<T> above = sqrt(Complex<T>{1 + z.re, z.im});
  return {smalt::atan2(z.re, (below * above).re), smalt::asinh((conjugate(below) * above).im)};
}

template <class T>
Complex<T> acos(Complex<T> z) {
  const Complex<T> below = sqrt(Complex<T>{1 - z.re, -z.im});
  const Complex<T> above = sqrt(Complex<T>{1 + z.re, z.im});
  return {2 * smalt::atan2(below.re, above.re), smalt::asinh((conjugate(above) * below).im)};
}

template <class T>
Complex<T> acosh(Complex<T> z) {
  const Complex<T> angle = acos(z);
  return {smalt::abs(angle.im), smalt::copysign(angle.re, z.im)};
}

template <class T>
Complex<T> atanh(Complex<T> z) {
  const T gap = smalt::hypot(1 - smalt::abs(z.re), z.im);
  return {smalt::copysign(smalt::log1p(4 * (smalt::abs(z.re) / gap) / gap) / 4, z.re),
          (smalt::atan2(z.im, 1 + z.re) + smalt::atan2(z.im, 1 - z.re)) / 2};
}

}  // namespace smalt::tensor::elementary
