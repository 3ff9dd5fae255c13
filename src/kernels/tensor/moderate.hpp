// Some functions vectorise only for arguments of a moderate size. A CPU uses these forms of them
// for a run whose elements all suit.
#pragma once

#include "kernels/tensor/functions.hpp"

namespace smalt::tensor {

template <class Function, class T>
struct Moderate {
  static constexpr bool kExists = false;
};

// The rounded quotient's whole part is right or one too large, and either leaves an exact rest.
template <class T>
struct ModerateDivision {
  static constexpr bool kExists = is_real<T>;

  static SMALT_INLINE bool suits(T a, T b) {
    return abs(a / b) + 0 * b < 1 / (8 * kEpsilon<T>);  // Not if b is infinite.
  }
  static SMALT_INLINE T remainder(T a, T b) {
    const T rest = fma(-math::trunc(abs(a / b)), abs(b), abs(a));
    return copysign(rest < 0 ? rest + abs(b) : rest, a);
  }
};

template <class T>
struct Moderate<TruncatedRemainder, T> : ModerateDivision<T> {
  static SMALT_INLINE T at(T a, T b) { return ModerateDivision<T>::remainder(a, b); }
};
template <class T>
struct Moderate<FlooredRemainder, T> : ModerateDivision<T> {
  static SMALT_INLINE T at(T a, T b) {
    return floored_remainder(ModerateDivision<T>::remainder(a, b), b);
  }
};
template <class T>
struct Moderate<FlooredQuotient, T> : ModerateDivision<T> {
  static SMALT_INLINE T at(T a, T b) {
    return floored_quotient(a, b, ModerateDivision<T>::remainder(a, b));
  }
};

// The sine of an angle that has grown by some quarter turns.
template <int Quarters>
struct ModerateAngle {
  static constexpr bool kExists = true;

  static SMALT_INLINE bool suits(double x, double /*unused*/) { return abs(x) < 0x1p24; }
  static SMALT_INLINE double at(double x, double /*unused*/) {
    constexpr double kRounder = 0x1.8p52;
    const double shifted = x * (2 / kPi<double>)+kRounder;
    const double n = kRounder - shifted;
    const double r = fma(n, -0x1.f1976b7ed8fbcp-110,
                         fma(n, 0x1.1a62633145c07p-54, fma(n, 0x1.921fb54442d18p0, x)));
    const double s = r * r;
    const double odd =
        r + r * s *
                polynomial(s, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800,
                           1. / 6227020800, -1. / 1307674368000, 1. / 355687428096000);
    const double even = polynomial(s, 1, -0.5, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800,
                                   1. / 479001600, -1. / 87178291200, 1. / 20922789888000);
    const u64 quarter = bit_cast<u64>(shifted) + Quarters;
    const double size = (quarter & 1) == 0 ? odd : even;
    return Quarters == 0 && x == 0 ? x
                                   : bit_cast<double>(bit_cast<u64>(size) ^ (quarter >> 1 << 63));
  }
};

template <>
struct Moderate<Sin, double> : ModerateAngle<0> {};
template <>
struct Moderate<Cos, double> : ModerateAngle<1> {};

// Replaces the first input's run with the function's, if every element suits.
template <class Function, class T, int N>
SMALT_INLINE bool apply_if_moderate(T (&runs)[kMaxInputs][N], int count) {
  using Form = Moderate<Function, T>;
  if constexpr (target::Member::kSerial && Form::kExists) {
    constexpr int kLast = kArity<Function> - 1;
    int misfits = 0;
    for (int i = 0; i < count; ++i) misfits += !Form::suits(runs[0][i], runs[kLast][i]);
    if (misfits > 0) return false;
    for (int i = 0; i < count; ++i) runs[0][i] = Form::at(runs[0][i], runs[kLast][i]);
    return true;
  } else {
    return false;
  }
}

}  // namespace smalt::tensor
