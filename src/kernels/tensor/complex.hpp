// Complex numbers for kernels, and the few functions that let one source serve real numbers too.
#pragma once

#include "kernels/tensor/special.hpp"
#include "smalt/kernel.hpp"

namespace smalt::tensor {

template <class T>
struct Complex {
  T re;
  T im;

  Complex() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): a real number is a complex one.
  constexpr Complex(T real, T imaginary = 0) : re(real), im(imaginary) {}

  friend Complex operator-(Complex z) { return {-z.re, -z.im}; }
  friend Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend Complex operator*(Complex a, T b) { return {a.re * b, a.im * b}; }
  friend Complex operator/(Complex a, T b) { return {a.re / b, a.im / b}; }
  friend Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  // Smith's method, which squares nothing and so overflows only if the quotient does.
  friend SMALT_INLINE Complex operator/(Complex a, Complex b) {
    const bool is_steep = smalt::abs(b.im) > smalt::abs(b.re);
    const Complex top{is_steep ? a.im : a.re, is_steep ? -a.re : a.im};
    const Complex bottom{is_steep ? b.im : b.re, is_steep ? -b.re : b.im};
    const T slope = bottom.im / bottom.re;
    const Complex turned = top * Complex{1, -slope};
    const bool is_zero = (b.re == 0) & (b.im == 0);
    return Complex{is_zero ? a.re : turned.re, is_zero ? a.im : turned.im} /
           (is_zero ? T{0} : bottom.re + bottom.im * slope);
  }
  friend bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
};

template <class T>
SMALT_INLINE T real_part(T x) {
  return x;
}
template <class T>
SMALT_INLINE T real_part(Complex<T> z) {
  return z.re;
}
template <class Number>
using RealOf = decltype(real_part(Number{}));

template <class T>
SMALT_INLINE T conjugate(T x) {
  return x;
}
template <class T>
SMALT_INLINE Complex<T> conjugate(Complex<T> z) {
  return {z.re, -z.im};
}

template <class T>
SMALT_INLINE T modulus(T x) {
  return smalt::abs(x);
}
template <class T>
SMALT_INLINE T modulus(Complex<T> z) {
  return hypotenuse(z.re, z.im);
}

// Within a factor of the root of 2 of the modulus, and cheaper. LAPACK chooses pivots by it.
template <class T>
SMALT_INLINE T taxicab_size(T x) {
  return smalt::abs(x);
}
template <class T>
SMALT_INLINE T taxicab_size(Complex<T> z) {
  return smalt::abs(z.re) + smalt::abs(z.im);
}

template <class Number>
SMALT_INLINE RealOf<Number> squared_modulus(Number z) {
  return real_part(conjugate(z) * z);
}

}  // namespace smalt::tensor
