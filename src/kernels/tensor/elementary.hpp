// Elementary functions of float or double. The C library's do not vectorise, so a CPU has its own
// for float, and the commonest for double, without branches and to within a few ulps.
#pragma once

#include "kernels/tensor/run.hpp"

namespace smalt::tensor {

namespace math = target::math;

template <class T>
inline constexpr T kPi = static_cast<T>(3.14159265358979323846);
template <class T>
inline constexpr T kRootPi = static_cast<T>(1.77245385090551602730);
template <class T>
inline constexpr T kRootHalf = static_cast<T>(0.70710678118654752440);
template <class T>
inline constexpr T kEpsilon = static_cast<T>(is_same<T, float> ? 0x1p-24F : 0x1p-53F);

template <class T>
SMALT_INLINE bool is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <class T>
SMALT_INLINE T not_a_number() {
  return static_cast<T>(bit_cast<float>(0x7fc00000U));
}

template <class T>
inline constexpr T kLn2 = static_cast<T>(0.69314718055994530942);

template <class T>
inline constexpr bool kOwnSeries = is_same<T, float> && target::Member::kSerial;

// The coefficients run from the lowest power up.
template <class T, class... Higher>
SMALT_INLINE T polynomial(T x, Plain<T> lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return lowest;
  } else {
    return multiply_add(polynomial(x, higher...), x, lowest);
  }
}

// x is a whole number of times log 2, and a rest whose exponential is 1 + excess.
struct Doublings {
  u64 biased;  // That number, plus twice a double's bias.
  double excess;

  SMALT_INLINE explicit Doublings(double x) {
    constexpr double kRounder = 0x1.8p52;
    const double shifted = multiply_add(x, 1 / kLn2<double>, kRounder);
    const double n = shifted - kRounder;
    const double r = multiply_add(n, -0x1.a39ef35793c76p-33, multiply_add(n, -0x1.62e42feep-1, x));
    biased = bit_cast<u64>(shifted) - bit_cast<u64>(kRounder) + 2046;
    // Even and odd powers apart, which halves the chain of operations.
    const double s = r * r;
    const double even =
        polynomial(s, 0.5, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800, 1. / 479001600);
    const double odd =
        polynomial(s, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800, 1. / 6227020800);
    excess = multiply_add(multiply_add(odd, r, even), s, r);
  }
};

template <class T>
SMALT_INLINE T exponential(T x) {
  if constexpr (kOwnSeries<T>) {
    constexpr float kRounder = 0x1.8p23F;
    const bool vanishes = x < -104;
    const float bounded = vanishes ? 0 : min(x, 89.F);
    const float shifted = multiply_add(bounded, 1.44269504F, kRounder);
    const float n = shifted - kRounder;
    const float r = multiply_add(n, 2.12194440e-4F, multiply_add(n, -0.693359375F, bounded));
    const float sum =
        polynomial(r, 1, 1, 0.5F, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040);
    // 2^n in two halves, since it may be subnormal or infinite.
    const u32 biased = bit_cast<u32>(shifted) - bit_cast<u32>(kRounder) + 254;
    const u32 half = biased / 2;
    return vanishes ? 0
                    : sum * bit_cast<float>(half << 23) * bit_cast<float>((biased - half) << 23);
  } else if constexpr (target::Member::kSerial) {
    const bool vanishes = x < -746;
    const Doublings e(vanishes ? 0 : min(x, 710.));
    const u64 half = e.biased / 2;
    return vanishes ? 0
                    : (1 + e.excess) * bit_cast<double>(half << 52) *
                          bit_cast<double>((e.biased - half) << 52);
  } else {
    return exp(x);
  }
}

template <class T>
SMALT_INLINE T hyperbolic_tangent(T x) {
  if constexpr (kOwnSeries<T>) {
    const float s = x * x;
    const float series = x * polynomial(s, 1, -1.F / 3, 2.F / 15, -17.F / 315, 62.F / 2835);
    const float outer = 1 - 2 / (exponential(2 * abs(x)) + 1);
    return s < 0.09F ? series : copysign(outer, x);
  } else if constexpr (target::Member::kSerial) {
    const Doublings e(2 * min(abs(x), 20.));
    const auto power = bit_cast<double>((e.biased - 1023) << 52);
    const double less_one = multiply_add(power, e.excess, power - 1);
    return copysign(less_one / (less_one + 2), x);
  } else {
    return tanh(x);
  }
}

// Defines `name` as the library's `function`, or as the body that follows where series serve.
#define SMALT_WITH_SERIES(name, function) \
  template <class T>                      \
  SMALT_INLINE T name##_by_series(T x);   \
  template <class T>                      \
  SMALT_INLINE T name(T x) {              \
    if constexpr (kOwnSeries<T>) {        \
      return name##_by_series(x);         \
    } else {                              \
      return math::function(x);           \
    }                                     \
  }                                       \
  template <class T>                      \
  SMALT_INLINE T name##_by_series(T x)

SMALT_WITH_SERIES(power_of_two, exp2) {
  const T whole = rint(clamp(x, -160.F, 130.F));
  const u32 biased = bit_cast<u32>(whole + 0x1.8p23F) - bit_cast<u32>(0x1.8p23F) + 254;
  const T sum = polynomial(clamp(x - whole, -1.F, 1.F) * kLn2<T>, 1, 1, 0.5F, 1.F / 6, 1.F / 24,
                           1.F / 120, 1.F / 720, 1.F / 5040);
  return sum * bit_cast<T>(biased / 2 << 23) * bit_cast<T>((biased - biased / 2) << 23);
}

SMALT_WITH_SERIES(exponential_minus_one, expm1) {
  const T series =
      x * polynomial(x, 1, 0.5F, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040, 1.F / 40320);
  return abs(x) < 0.5F ? series : exponential(x) - 1;
}

// With x = m 2^e and m near 1, this is e * per_octave + log(m) * scale.
template <class T>
SMALT_INLINE T scaled_logarithm(T x, T per_octave, T scale) {
  const bool is_subnormal = x < 0x1p-126F;
  const u32 bits = bit_cast<u32>(is_subnormal ? x * 0x1p23F : x);
  const i32 octaves = static_cast<i32>(bits - bit_cast<u32>(kRootHalf<T>)) >> 23;
  const T excess = bit_cast<T>(bits - (static_cast<u32>(octaves) << 23)) - 1;
  const T s = excess / (2 + excess);  // log(m) = 2 atanh(s)
  const T near =
      excess - s * (excess - s * s * polynomial(s * s, 2.F / 3, 2.F / 5, 2.F / 7, 2.F / 9));
  const T sum =
      multiply_add(static_cast<T>(octaves - (is_subnormal ? 23 : 0)), per_octave, near * scale);
  return x > 0 ? (x < infinity<T>() ? sum : x) : x == 0 ? -infinity<T>() : not_a_number<T>();
}

SMALT_INLINE double logarithm_of_double(double x) {
  constexpr u64 kOne = u64{1023} << 52;
  const bool is_subnormal = x < 0x1p-1022;
  const u64 bits = bit_cast<u64>(is_subnormal ? x * 0x1p52 : x);
  const u64 biased = (bits - bit_cast<u64>(kRootHalf<double>) + kOne) >> 52;
  const double octaves =
      bit_cast<double>(biased | bit_cast<u64>(0x1p52)) - (0x1p52 + (is_subnormal ? 1075 : 1023));
  const double excess = bit_cast<double>(bits - (biased << 52) + kOne) - 1;
  const double s = excess / (2 + excess);
  const double series = polynomial(s * s, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15,
                                   2. / 17, 2. / 19, 2. / 21);
  const double sum = multiply_add(octaves, kLn2<double>, excess - s * (excess - s * s * series));
  return x > 0    ? (x < infinity<double>() ? sum : x)
         : x == 0 ? -infinity<double>()
                  : not_a_number<double>();
}

template <class T>
SMALT_INLINE T logarithm(T x) {
  if constexpr (kOwnSeries<T>) {
    return scaled_logarithm(x, kLn2<T>, 1.F);
  } else if constexpr (target::Member::kSerial) {
    return logarithm_of_double(x);
  } else {
    return math::log(x);
  }
}
SMALT_WITH_SERIES(binary_logarithm, log2) { return scaled_logarithm(x, 1.F, 1 / kLn2<T>); }
SMALT_WITH_SERIES(decimal_logarithm, log10) {
  // The logarithm of a power of ten must be whole, which takes more than a float's digits.
  const T rough = logarithm(x) * 0.434294482F;
  return abs(rough - rint(rough)) <= abs(rough) * 0x1p-23F ? rint(rough) : rough;
}

SMALT_WITH_SERIES(logarithm_of_one_plus, log1p) {
  const T sum = 1 + x;
  const T lost = (x - (sum - 1)) / sum;
  return copysign(logarithm(sum) + (is_finite(lost) ? lost : 0), x);
}

// The sine of an angle, after that has grown by some turns. 1 / 2 pi comes in pieces of 29 bits,
// whose products with a float are exact, so that whole turns drop out of any angle.
template <class T>
SMALT_INLINE double turned_sine(T angle, double more) {
  const auto part = [x = static_cast<double>(angle)](double piece) {
    return x * piece - rint(x * piece);
  };
  const double turns = part(0x1.45f306dp-3) + more + part(0x1.9391054p-32) + part(0x1.4fe13abp-61) +
                       part(0x1.d1f534dp-90) + part(0x1.b81b6c5p-119) +
                       angle * 0x1.5993c439041fep-150;
  const double within = turns - rint(turns);
  const double r = 2 * kPi<double> * copysign(min(abs(within), 0.5 - abs(within)), within);
  return r * polynomial(r * r, 1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800,
                        1. / 6227020800);
}

SMALT_WITH_SERIES(sine, sin) { return x == 0 ? x : static_cast<T>(turned_sine(x, 0)); }
SMALT_WITH_SERIES(cosine, cos) { return static_cast<T>(turned_sine(x, 0.25)); }
SMALT_WITH_SERIES(tangent, tan) { return sine(x) / cosine(x); }

// The polynomials of these two are Chebyshev interpolants.
SMALT_WITH_SERIES(arc_tangent, atan) {
  const T r = abs(x) > 1 ? 1 / abs(x) : abs(x);
  const T angle = r + r * r * r *
                          polynomial(r * r, -0.333333313F, 0.199997395F, -0.142785683F,
                                     0.110337645F, -0.0865688026F, 0.0625016913F, -0.0358715393F,
                                     0.0135077713F, -0.00238699722F);
  return copysign(abs(x) > 1 ? kPi<T> / 2 - angle : angle, x);
}

SMALT_WITH_SERIES(error_function, erf) {
  const T inner =
      x + x * polynomial(x * x, 0.128379166F, -0.37612626F, 0.112835944F, -0.0268542115F,
                         0.00518908724F, -0.00080168643F, 7.87587487e-05F);
  const T log_rest =
      polynomial(min(abs(x), 4.F) - 1, -1.84960556F, -2.63896775F, -0.84310472F, -0.041575741F,
                 0.0100778081F, -0.00205430086F, 0.000320239575F, -3.29608301e-05F, 1.6371514e-06F);
  return abs(x) < 1 ? inner : copysign(1 - exponential(log_rest), x);
}

SMALT_WITH_SERIES(arc_sine, asin) { return arc_tangent(x / sqrt((1 - x) * (1 + x))); }
SMALT_WITH_SERIES(arc_cosine, acos) { return 2 * arc_tangent(sqrt((1 - x) / (1 + x))); }

// Squaring exp(x / 2) overflows no sooner than the results do.
SMALT_WITH_SERIES(hyperbolic_cosine, cosh) {
  const T root = exponential(abs(x) / 2);
  return root / 2 * root + 0.5F / (root * root);
}
SMALT_WITH_SERIES(hyperbolic_sine, sinh) {
  const T root = exponential(abs(x) / 2);
  const T series = x * polynomial(x * x, 1, 1.F / 6, 1.F / 120, 1.F / 5040, 1.F / 362880);
  return abs(x) < 1 ? series : copysign(root / 2 * root - 0.5F / (root * root), x);
}

SMALT_WITH_SERIES(area_tangent, atanh) {
  const T size = logarithm_of_one_plus(2 * abs(x) / (1 - abs(x))) / 2;
  return abs(x) > 1 ? not_a_number<T>() : copysign(size, x);
}

#undef SMALT_WITH_SERIES

template <class T>
SMALT_INLINE T angle_of(T y, T x) {
  if constexpr (kOwnSeries<T>) {
    // Two zeros or two infinities have no quotient.
    const T level = y == 0 ? 0 : 1;
    const T acute = arc_tangent(abs(y) == abs(x) ? level : abs(y / x));
    return copysign(bit_cast<i32>(x) < 0 ? kPi<T> - acute : acute, y);
  } else {
    return math::atan2(y, x);
  }
}

template <class T>
SMALT_INLINE T hypotenuse(T a, T b) {
  if constexpr (kOwnSeries<T>) {
    const auto root = static_cast<T>(sqrt(double{a} * a + double{b} * b));
    const T known = abs(a) == infinity<T>() ? abs(a) : root;
    return abs(b) == infinity<T>() ? abs(b) : known;
  } else {
    return math::hypot(a, b);
  }
}

}  // namespace smalt::tensor
