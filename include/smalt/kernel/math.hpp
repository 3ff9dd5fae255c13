// Arithmetic for kernels. No target fuses a product with a sum unless the kernel says so, which
// keeps compensated sums exact and lets devices agree.
#pragma once

#include "smalt/kernel/target.hpp"
#include "smalt/kernel/types.hpp"

namespace smalt {

// Parameters have fixed types, so that the emulator's checked references convert. Being templates
// lets the platform's global functions win ties under `using namespace smalt`.
#define SMALT_FUNCTION    \
  template <class = void> \
  SMALT_INLINE
#define SMALT_UNARY(name, native)                                        \
  SMALT_FUNCTION float name(float x) { return target::math::native(x); } \
  SMALT_FUNCTION double name(double x) { return target::math::native(x); }
SMALT_UNARY(abs, fabs)
SMALT_UNARY(acos, acos)
SMALT_UNARY(acosh, acosh)
SMALT_UNARY(asin, asin)
SMALT_UNARY(asinh, asinh)
SMALT_UNARY(atan, atan)
SMALT_UNARY(atanh, atanh)
SMALT_UNARY(cbrt, cbrt)
SMALT_UNARY(ceil, ceil)
SMALT_UNARY(cos, cos)
SMALT_UNARY(cosh, cosh)
SMALT_UNARY(erf, erf)
SMALT_UNARY(erfc, erfc)
SMALT_UNARY(exp, exp)
SMALT_UNARY(exp2, exp2)
SMALT_UNARY(expm1, expm1)
SMALT_UNARY(floor, floor)
SMALT_UNARY(log, log)
SMALT_UNARY(log10, log10)
SMALT_UNARY(log1p, log1p)
SMALT_UNARY(log2, log2)
SMALT_UNARY(rint, rint)
SMALT_UNARY(round, round)
SMALT_UNARY(sin, sin)
SMALT_UNARY(sinh, sinh)
SMALT_UNARY(sqrt, sqrt)
SMALT_UNARY(tan, tan)
SMALT_UNARY(tanh, tanh)
SMALT_UNARY(trunc, trunc)
#undef SMALT_UNARY

// fma rounds once on every device. multiply_add is whichever form is faster.
#if defined(__x86_64__) && !defined(__FMA__) && !defined(__CUDACC__) && \
    !defined(__SYCL_DEVICE_ONLY__)
#define SMALT_MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#else
#define SMALT_MULTIPLY_ADD(a, b, c) fma(a, b, c)
#endif
#define SMALT_REAL(T)                                                                      \
  SMALT_FUNCTION T rsqrt(T x) { return 1 / sqrt(x); }                                      \
  SMALT_FUNCTION T atan2(T y, T x) { return target::math::atan2(y, x); }                   \
  SMALT_FUNCTION T fmod(T x, T y) { return target::math::fmod(x, y); }                     \
  SMALT_FUNCTION T hypot(T x, T y) { return target::math::hypot(x, y); }                   \
  SMALT_FUNCTION T lerp(T from, T to, T share) { return (1 - share) * from + share * to; } \
  SMALT_FUNCTION T pow(T x, T y) { return target::math::pow(x, y); }                       \
  SMALT_FUNCTION T copysign(T x, T y) { return target::math::copysign(x, y); }             \
  SMALT_FUNCTION T fma(T a, T b, T c) { return target::math::fma(a, b, c); }               \
  SMALT_FUNCTION T multiply_add(T a, T b, T c) { return SMALT_MULTIPLY_ADD(a, b, c); }
SMALT_REAL(float)
SMALT_REAL(double)
#undef SMALT_REAL
#undef SMALT_MULTIPLY_ADD

// Where a comparison with NaN fails, these return their first argument.
#define SMALT_ORDERED(T)                                             \
  SMALT_FUNCTION constexpr T min(T a, T b) { return b < a ? b : a; } \
  SMALT_FUNCTION constexpr T max(T a, T b) { return a < b ? b : a; } \
  SMALT_FUNCTION constexpr T clamp(T x, T low, T high) { return min(max(x, low), high); }
SMALT_ORDERED(i32)
SMALT_ORDERED(u32)
SMALT_ORDERED(i64)
SMALT_ORDERED(u64)
SMALT_ORDERED(float)
SMALT_ORDERED(double)
#undef SMALT_ORDERED

SMALT_FUNCTION constexpr i32 abs(i32 x) { return x < 0 ? -x : x; }
SMALT_FUNCTION constexpr i64 abs(i64 x) { return x < 0 ? -x : x; }

SMALT_FUNCTION bool is_nan(float x) { return x != x; }   // NOLINT(misc-redundant-expression)
SMALT_FUNCTION bool is_nan(double x) { return x != x; }  // NOLINT(misc-redundant-expression)
#undef SMALT_FUNCTION

template <class T>
SMALT_INLINE T infinity() {
  return static_cast<T>(bit_cast<float>(0x7f800000U));
}

SMALT_INLINE bool is_finite(float x) { return abs(x) < infinity<float>(); }
SMALT_INLINE bool is_finite(double x) { return abs(x) < infinity<double>(); }

}  // namespace smalt
