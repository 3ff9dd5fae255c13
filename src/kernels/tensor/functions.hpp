// The elementwise functions. Each is written once, over the type of the computation, and takes its
// arguments in the order of PyTorch's operator where there is one.
#pragma once

#include "kernels/tensor/bessel.hpp"
#include "kernels/tensor/special.hpp"

namespace smalt::tensor {

// What a function takes and gives.
enum class Domain : u8 {
  any,
  real,      // Integers are converted to floating point.
  floating,  // Integers are refused.
  integral,
  predicate,  // Any type, and the result is boolean.
};

// Each function is a struct, which generated source calls by name. See also function_list.hpp.
#define SMALT_ELEMENTWISE(Name, domain, ...)          \
  struct Name {                                       \
    static constexpr Domain kDomain = Domain::domain; \
    static constexpr const char* kName = #Name;       \
    template <class T>                                \
    static SMALT_INLINE T at(__VA_ARGS__);            \
  };                                                  \
  template <class T>                                  \
  SMALT_INLINE T Name::at(__VA_ARGS__)

// Arithmetic.
SMALT_ELEMENTWISE(Copy, any, T x) { return x; }
SMALT_ELEMENTWISE(Add, any, T a, T b, T alpha) { return a + alpha * b; }
SMALT_ELEMENTWISE(Subtract, any, T a, T b, T alpha) { return a - alpha * b; }
SMALT_ELEMENTWISE(Multiply, any, T a, T b) { return a * b; }
SMALT_ELEMENTWISE(Divide, real, T a, T b) { return a / b; }
SMALT_ELEMENTWISE(Negate, any, T x) { return -x; }
SMALT_ELEMENTWISE(Abs, any, T x) { return abs(x); }
SMALT_ELEMENTWISE(Sign, any, T x) { return static_cast<T>((x > 0) - (x < 0)); }
SMALT_ELEMENTWISE(AddProduct, any, T x, T a, T b, T factor) { return x + factor * a * b; }
SMALT_ELEMENTWISE(AddQuotient, floating, T x, T a, T b, T factor) { return x + factor * a / b; }
SMALT_ELEMENTWISE(Combine, any, T a, T alpha, T b, T beta) { return alpha * a + beta * b; }
SMALT_ELEMENTWISE(Lerp, floating, T from, T to, T weight) {
  return abs(weight) < T{0.5F} ? from + weight * (to - from) : to - (to - from) * (1 - weight);
}
SMALT_ELEMENTWISE(Power, any, T base, T exponent) {
  if constexpr (is_real<T>) {
    return pow(base, exponent);
  } else {
    if (exponent < 0 && abs(base) != 1) return 0;
    u64 result = 1;
    for (u64 square = base, bits = abs(exponent); bits != 0; bits /= 2, square *= square) {
      if (bits % 2 != 0) result *= square;
    }
    return static_cast<T>(result);
  }
}

// Rounding, and division that rounds. An integer divided by 0 gives 0: the caller must check.
#define SMALT_ROUNDING(Name, function) \
  SMALT_ELEMENTWISE(Name, any, T x) {  \
    if constexpr (is_real<T>) {        \
      return math::function(x);        \
    } else {                           \
      return x;                        \
    }                                  \
  }
SMALT_ROUNDING(Ceil, ceil)
SMALT_ROUNDING(Floor, floor)
SMALT_ROUNDING(Round, rint)
SMALT_ROUNDING(Truncate, trunc)
#undef SMALT_ROUNDING
SMALT_ELEMENTWISE(Fraction, floating, T x) { return x - math::trunc(x); }
SMALT_ELEMENTWISE(TruncatedQuotient, any, T a, T b) {
  if constexpr (is_real<T>) {
    return math::trunc(a / b);
  } else {
    return b == 0 ? 0 : b == -1 ? -a : a / b;
  }
}
SMALT_ELEMENTWISE(TruncatedRemainder, any, T a, T b) {
  if constexpr (is_real<T>) {
    return math::fmod(a, b);
  } else {
    return a - b * TruncatedQuotient::at(a, b);
  }
}
// These two start from the truncated remainder.
template <class T>
SMALT_INLINE T floored_remainder(T remainder, T b) {
  return (b < 0 ? -remainder : remainder) < 0 ? remainder + b : remainder;
}
template <class T>
SMALT_INLINE T floored_quotient(T a, T b, T remainder) {
  const T excess = (b < 0 ? -remainder : remainder) < 0 ? 1 : 0;
  if constexpr (is_real<T>) {
    const T quotient = rint((a - remainder) / b) - excess;
    return b == 0 ? a / b : quotient == 0 ? copysign(T{0}, a / b) : quotient;
  } else {
    return TruncatedQuotient::at(a, b) - excess;
  }
}
SMALT_ELEMENTWISE(FlooredRemainder, any, T a, T b) {
  return floored_remainder(TruncatedRemainder::at(a, b), b);
}
SMALT_ELEMENTWISE(FlooredQuotient, any, T a, T b) {
  return floored_quotient(a, b, TruncatedRemainder::at(a, b));
}

// Choosing.
SMALT_ELEMENTWISE(Maximum, any, T a, T b) { return a > b || is_nan(a) ? a : b; }
SMALT_ELEMENTWISE(Minimum, any, T a, T b) { return a < b || is_nan(a) ? a : b; }
SMALT_ELEMENTWISE(MaximumNumber, any, T a, T b) { return a > b || is_nan(b) ? a : b; }
SMALT_ELEMENTWISE(MinimumNumber, any, T a, T b) { return a < b || is_nan(b) ? a : b; }
// GCC would not vectorise the Minimum of a Maximum.
SMALT_ELEMENTWISE(Clamp, any, T x, T low, T high) {
  const T raised = x <= low ? low : x;
  const T within = raised >= high ? high : raised;
  const bool lacks_low = is_nan(low);
  const bool lacks_high = is_nan(high);
  return (lacks_low | lacks_high) ? low + high : within;
}
SMALT_ELEMENTWISE(Where, any, T condition, T a, T b) { return condition != 0 ? a : b; }
SMALT_ELEMENTWISE(Heaviside, any, T x, T at_zero) { return x == 0 ? at_zero : T(x > 0); }

SMALT_ELEMENTWISE(ReplaceNonFinite, floating, T x, T for_nan, T highest, T lowest) {
  return is_finite(x) ? x : is_nan(x) ? for_nan : x > 0 ? highest : lowest;
}
SMALT_ELEMENTWISE(WhereAtMost, any, T a, T b, T x) { return a <= b ? x : 0; }

// Comparisons and logic.
SMALT_ELEMENTWISE(Equal, predicate, T a, T b) { return a == b; }
SMALT_ELEMENTWISE(NotEqual, predicate, T a, T b) { return a != b; }
SMALT_ELEMENTWISE(Less, predicate, T a, T b) { return a < b; }
SMALT_ELEMENTWISE(LessEqual, predicate, T a, T b) { return a <= b; }
SMALT_ELEMENTWISE(Greater, predicate, T a, T b) { return a > b; }
SMALT_ELEMENTWISE(GreaterEqual, predicate, T a, T b) { return a >= b; }
SMALT_ELEMENTWISE(Same, predicate, T a, T b) { return a == b || (is_nan(a) && is_nan(b)); }
SMALT_ELEMENTWISE(BothWithin, predicate, T a, T b, T low, T high) {
  return (a >= low) & (a <= high) & (b >= low) & (b <= high);
}
SMALT_ELEMENTWISE(IsNan, predicate, T x) { return is_nan(x); }
SMALT_ELEMENTWISE(IsNonzero, predicate, T x) { return x != 0; }
SMALT_ELEMENTWISE(LogicalNot, predicate, T x) { return x == 0; }
SMALT_ELEMENTWISE(LogicalAnd, predicate, T a, T b) { return (a != 0) & (b != 0); }
SMALT_ELEMENTWISE(LogicalOr, predicate, T a, T b) { return (a != 0) | (b != 0); }
SMALT_ELEMENTWISE(LogicalXor, predicate, T a, T b) { return (a != 0) != (b != 0); }
SMALT_ELEMENTWISE(SignBit, predicate, T x) {
  if constexpr (is_real<T>) x = copysign(T{1}, x);
  return x < 0;
}

// Integers.
SMALT_ELEMENTWISE(BitwiseNot, integral, T x) { return ~x; }
SMALT_ELEMENTWISE(BitwiseAnd, integral, T a, T b) { return a & b; }
SMALT_ELEMENTWISE(BitwiseOr, integral, T a, T b) { return a | b; }
SMALT_ELEMENTWISE(BitwiseXor, integral, T a, T b) { return a ^ b; }
SMALT_ELEMENTWISE(ShiftLeft, integral, T x, T bits) {
  return bits < 0 || bits > 63 ? 0 : x << bits;
}
SMALT_ELEMENTWISE(ShiftRight, integral, T x, T bits) {
  return x >> (bits < 0 || bits > 63 ? 63 : bits);
}
SMALT_ELEMENTWISE(CommonDivisor, integral, T a, T b) {
  while (b != 0) {
    const T remainder = TruncatedRemainder::at(a, b);
    a = b;
    b = remainder;
  }
  return abs(a);
}
SMALT_ELEMENTWISE(CommonMultiple, integral, T a, T b) {
  return abs(TruncatedQuotient::at(a, CommonDivisor::at(a, b)) * b);
}

// `place` brought into [0, last] by reflecting it in the ends.
SMALT_ELEMENTWISE(Mirror, integral, T place, T last) { return last - abs(last - abs(place)); }
// On the bits of two floats, given those of the sign and of infinity.
SMALT_ELEMENTWISE(NextAfter, integral, T x, T toward, T sign, T infinite) {
  const T size = x & ~sign;
  const T target = toward & ~sign;
  if (size > infinite || target > infinite) return size > infinite ? x : toward;
  if (x == toward || (size | target) == 0) return toward;
  if (size == 0) return (toward & sign) | 1;
  return size > target || ((x ^ toward) & sign) != 0 ? x - 1 : x + 1;
}

// Elementary functions.
SMALT_ELEMENTWISE(Reciprocal, real, T x) { return 1 / x; }
SMALT_ELEMENTWISE(Sqrt, real, T x) { return sqrt(x); }
SMALT_ELEMENTWISE(InverseSqrt, real, T x) { return 1 / sqrt(x); }
SMALT_ELEMENTWISE(Exp, real, T x) { return exponential(x); }
SMALT_ELEMENTWISE(Exp2, real, T x) { return power_of_two(x); }
SMALT_ELEMENTWISE(Expm1, real, T x) { return exponential_minus_one(x); }
SMALT_ELEMENTWISE(Log, real, T x) { return logarithm(x); }
SMALT_ELEMENTWISE(Log2, real, T x) { return binary_logarithm(x); }
SMALT_ELEMENTWISE(Log10, real, T x) { return decimal_logarithm(x); }
SMALT_ELEMENTWISE(Log1p, real, T x) { return logarithm_of_one_plus(x); }
SMALT_ELEMENTWISE(Sin, real, T x) { return sine(x); }
SMALT_ELEMENTWISE(Cos, real, T x) { return cosine(x); }
SMALT_ELEMENTWISE(Tan, real, T x) { return tangent(x); }
SMALT_ELEMENTWISE(Asin, real, T x) { return arc_sine(x); }
SMALT_ELEMENTWISE(Acos, real, T x) { return arc_cosine(x); }
SMALT_ELEMENTWISE(Atan, real, T x) { return arc_tangent(x); }
SMALT_ELEMENTWISE(Atan2, real, T y, T x) { return angle_of(y, x); }
SMALT_ELEMENTWISE(Sinh, real, T x) { return hyperbolic_sine(x); }
SMALT_ELEMENTWISE(Cosh, real, T x) { return hyperbolic_cosine(x); }
SMALT_ELEMENTWISE(Tanh, real, T x) { return hyperbolic_tangent(x); }
SMALT_ELEMENTWISE(Asinh, real, T x) { return math::asinh(x); }
SMALT_ELEMENTWISE(Acosh, real, T x) { return math::acosh(x); }
SMALT_ELEMENTWISE(Atanh, real, T x) { return area_tangent(x); }
SMALT_ELEMENTWISE(Sinc, real, T x) { return x == 0 ? 1 : sin(kPi<T> * x) / (kPi<T> * x); }
SMALT_ELEMENTWISE(Hypot, floating, T a, T b) { return hypotenuse(a, b); }
SMALT_ELEMENTWISE(CopySign, real, T x, T sign) { return copysign(x, sign); }
SMALT_ELEMENTWISE(XLogY, real, T x, T y) { return x == 0 && !is_nan(y) ? 0 : x * logarithm(y); }
SMALT_ELEMENTWISE(XLog1pY, real, T x, T y) {
  return x == 0 && !is_nan(y) ? 0 : x * logarithm_of_one_plus(y);
}
// Equal infinities have no gap.
SMALT_ELEMENTWISE(LogAddExp, floating, T a, T b) {
  return Maximum::at(a, b) + logarithm_of_one_plus(exponential(a == b ? 0 : -abs(a - b)));
}
SMALT_ELEMENTWISE(LogAddExp2, floating, T a, T b) {
  return Maximum::at(a, b) +
         logarithm_of_one_plus(power_of_two(a == b ? 0 : -abs(a - b))) / kLn2<T>;
}
SMALT_ELEMENTWISE(Angle, real, T x) { return x < 0 ? kPi<T> : is_nan(x) ? x : 0; }
SMALT_ELEMENTWISE(RoundScaled, floating, T x, T up, T down) {
  return rint(x * up / down) * down / up;
}
// x 2^n for a whole n, in three steps, since that power may not be representable.
SMALT_ELEMENTWISE(ScaleByOctaves, real, T x, T n) {
  constexpr T kMost = is_same<T, float> ? 360 : 3000;
  const T third = math::trunc(clamp(n, -kMost, kMost) / 3);
  const T factor = power_of_two(third);
  return x * power_of_two(clamp(n, -kMost, kMost) - 2 * third) * factor * factor;
}
// The n that puts |x| / 2^n in [1/2, 1).
SMALT_ELEMENTWISE(BinaryExponent, floating, T x) {
  const T normal = abs(x) < 1 ? abs(x) / kEpsilon<T> : abs(x);
  if (x == 0 || !is_finite(x)) return 0;
  if constexpr (is_same<T, float>) {
    return (bit_cast<i32>(normal) >> 23) - 126 - (abs(x) < 1 ? 24 : 0);
  } else {
    return (bit_cast<i64>(normal) >> 52) - 1022 - (abs(x) < 1 ? 53 : 0);
  }
}

// Special functions.
SMALT_ELEMENTWISE(Erf, real, T x) { return error_function(x); }
SMALT_ELEMENTWISE(Erfc, real, T x) { return complementary_erf(x); }
SMALT_ELEMENTWISE(ScaledErfc, real, T x) { return scaled_erfc(x); }
SMALT_ELEMENTWISE(InverseErf, real, T x) { return copysign(inverse_erf(abs(x), 1 - abs(x)), x); }
SMALT_ELEMENTWISE(NormalQuantile, real, T p) {
  return copysign(inverse_erf(abs(2 * p - 1), 2 * min(p, 1 - p)), 2 * p - 1) / kRootHalf<T>;
}
SMALT_ELEMENTWISE(LogGamma, real, T x) { return math::lgamma(x); }
SMALT_ELEMENTWISE(Digamma, real, T x) { return digamma(x); }
SMALT_ELEMENTWISE(Zeta, real, T s, T q) { return hurwitz_zeta(s, q); }
SMALT_ELEMENTWISE(LowerGamma, floating, T a, T x) { return incomplete_gamma(a, x, false); }
SMALT_ELEMENTWISE(UpperGamma, floating, T a, T x) { return incomplete_gamma(a, x, true); }
SMALT_ELEMENTWISE(ScaledBesselI0, real, T x) { return scaled_bessel_i(0, x); }
SMALT_ELEMENTWISE(ScaledBesselI1, real, T x) { return scaled_bessel_i(1, x); }
SMALT_ELEMENTWISE(BesselI0, real, T x) { return scaled_bessel_i(0, x) * exp(abs(x)); }
SMALT_ELEMENTWISE(BesselI1, real, T x) { return scaled_bessel_i(1, x) * exp(abs(x)); }
SMALT_ELEMENTWISE(BesselJ, real, T x, T order) {
  return bessel(order != 0, false, abs(x)) * (order != 0 && x < 0 ? -1 : 1);
}
SMALT_ELEMENTWISE(BesselY, real, T x, T order) {
  return x < 0 ? not_a_number<T>() : bessel(order != 0, true, x);
}
SMALT_ELEMENTWISE(BesselK, real, T x, T order, T is_scaled) {
  return scaled_bessel_k(order, x) * (is_scaled != 0 ? 1 : exp(-x));
}
SMALT_ELEMENTWISE(SphericalBessel, real, T x) {
  return x == 0 ? 1 : abs(x) == infinity<T>() ? 0 : sin(x) / x;
}
SMALT_ELEMENTWISE(Airy, real, T x) { return airy(x); }
SMALT_ELEMENTWISE(Polygamma, real, T x, T order, T factor) {
  return factor * hurwitz_zeta(order + 1, x);
}
SMALT_ELEMENTWISE(LogNormalTail, real, T x) {
  const T t = x * kRootHalf<T>;
  return x < -1 ? log(scaled_erfc(-t) / 2) - t * t : log1p(-math::erfc(t) / 2);
}
SMALT_ELEMENTWISE(Entropy, real, T x) {
  return x == 0 ? 0 : x < 0 ? -infinity<T>() : -x * logarithm(x);
}
// The four kinds differ in their first degree alone, which is slope * x + offset.
SMALT_ELEMENTWISE(Chebyshev, real, T x, T n, T slope, T offset, T is_shifted) {
  const T y = is_shifted != 0 ? 2 * x - 1 : x;
  return recurrence(n, slope * y + offset,
                    [y](T /*k*/, T last, T before) { return 2 * y * last - before; });
}
SMALT_ELEMENTWISE(HermiteH, real, T x, T n) {
  return recurrence(n, 2 * x, [x](T k, T last, T before) { return 2 * (x * last - k * before); });
}
SMALT_ELEMENTWISE(HermiteHe, real, T x, T n) {
  return recurrence(n, x, [x](T k, T last, T before) { return x * last - k * before; });
}
SMALT_ELEMENTWISE(Laguerre, real, T x, T n) {
  return recurrence(n, 1 - x, [x](T k, T last, T before) {
    return ((2 * k + 1 - x) * last - k * before) / (k + 1);
  });
}
SMALT_ELEMENTWISE(Legendre, real, T x, T n) {
  return recurrence(
      n, x, [x](T k, T last, T before) { return ((2 * k + 1) * x * last - k * before) / (k + 1); });
}

// Activations, and their gradients given the output's, `g`.
SMALT_ELEMENTWISE(Relu, any, T x) { return x < 0 ? 0 : x; }
SMALT_ELEMENTWISE(Threshold, any, T x, T limit, T value) { return x <= limit ? value : x; }
SMALT_ELEMENTWISE(ThresholdGradient, any, T g, T x, T limit) { return x <= limit ? 0 : g; }
SMALT_ELEMENTWISE(ClampGradient, any, T g, T x, T low, T high) {
  return x <= low || x >= high ? 0 : g;
}
SMALT_ELEMENTWISE(LeakyRelu, floating, T x, T slope) { return x > 0 ? x : x * slope; }
SMALT_ELEMENTWISE(LeakyReluGradient, floating, T g, T x, T slope) { return x > 0 ? g : g * slope; }
SMALT_ELEMENTWISE(Sigmoid, real, T x) { return 1 / (1 + exponential(-x)); }
SMALT_ELEMENTWISE(SigmoidGradient, floating, T g, T y) { return g * (1 - y) * y; }
SMALT_ELEMENTWISE(TanhGradient, floating, T g, T y) { return g * (1 - y * y); }
SMALT_ELEMENTWISE(Silu, floating, T x) { return x * Sigmoid::at(x); }
SMALT_ELEMENTWISE(SiluGradient, floating, T g, T x) {
  const T sigmoid = Sigmoid::at(x);
  return g * sigmoid * (1 + x * (1 - sigmoid));
}
SMALT_ELEMENTWISE(Gelu, floating, T x) { return x / 2 * (1 + error_function(x * kRootHalf<T>)); }
SMALT_ELEMENTWISE(GeluGradient, floating, T g, T x) {
  const T density = exponential(-x * x / 2) * (kRootHalf<T> / kRootPi<T>);
  return g * ((1 + error_function(x * kRootHalf<T>)) / 2 + x * density);
}
template <class T>
inline constexpr T kGeluLinear = 2 * kRootHalf<T> / kRootPi<T>;
template <class T>
inline constexpr T kGeluCubic = kGeluLinear<T> * static_cast<T>(0.044715);
SMALT_ELEMENTWISE(TanhGelu, floating, T x) {
  return x / 2 * (1 + hyperbolic_tangent(x * (kGeluLinear<T> + kGeluCubic<T> * x * x)));
}
SMALT_ELEMENTWISE(TanhGeluGradient, floating, T g, T x) {
  const T y = hyperbolic_tangent(x * (kGeluLinear<T> + kGeluCubic<T> * x * x));
  return g / 2 * (1 + y + x * (1 - y * y) * (kGeluLinear<T> + 3 * kGeluCubic<T> * x * x));
}

SMALT_ELEMENTWISE(Elu, floating, T x, T alpha, T scale, T rate) {
  return scale * (x > 0 ? x : alpha * exponential_minus_one(x * rate));
}
SMALT_ELEMENTWISE(EluGradient, floating, T g, T alpha, T scale, T rate, T is_output, T x) {
  const T slope = is_output != 0 ? x + alpha * scale : alpha * scale * exponential(x * rate);
  return g * (x <= 0 ? rate * slope : scale);
}
SMALT_ELEMENTWISE(Gate, floating, T x, T gate) { return x * Sigmoid::at(gate); }
SMALT_ELEMENTWISE(GateGradient, floating, T g, T x, T gate) {
  return SigmoidGradient::at(g * x, Sigmoid::at(gate));
}
SMALT_ELEMENTWISE(HardSigmoid, floating, T x) { return Clamp::at<T>(x + 3, 0, 6) / 6; }
SMALT_ELEMENTWISE(HardSigmoidGradient, floating, T g, T x) { return abs(x) < 3 ? g / 6 : 0; }
SMALT_ELEMENTWISE(HardSwish, floating, T x) { return x * Clamp::at<T>(x + 3, 0, 6) / 6; }
SMALT_ELEMENTWISE(HardSwishGradient, floating, T g, T x) {
  return x <= -3 ? 0 : x < 3 ? g * (x / 3 + T{0.5F}) : g;
}
SMALT_ELEMENTWISE(SoftShrink, floating, T x, T limit) {
  return abs(x) <= limit ? 0 : x - copysign(limit, x);
}
// Of both shrinks. The hard one is this, with x for g.
SMALT_ELEMENTWISE(ShrinkGradient, floating, T g, T x, T limit) { return abs(x) <= limit ? 0 : g; }
SMALT_ELEMENTWISE(Softplus, floating, T x, T beta, T limit) {
  const T smooth = max(x * beta, T{0}) + logarithm_of_one_plus(exponential(-abs(x * beta)));
  return x * beta > limit ? x : smooth / beta;
}
SMALT_ELEMENTWISE(SoftplusGradient, floating, T g, T x, T beta, T limit) {
  return x * beta > limit ? g : Gate::at(g, x * beta);
}
// tanh(softplus(x)), given exp(x).
template <class T>
SMALT_INLINE T mish_gate(T power) {
  return power * (power + 2) / (power * (power + 2) + 2);
}
SMALT_ELEMENTWISE(Mish, floating, T x) { return x * mish_gate(exponential(min(x, T{40}))); }
SMALT_ELEMENTWISE(MishGradient, floating, T g, T x) {
  const T power = exponential(min(x, T{40}));
  const T gate = mish_gate(power);
  return g * (gate + x * (power / (1 + power)) * (1 - gate * gate));
}
// A negative margin is none.
SMALT_ELEMENTWISE(Logit, real, T x, T margin) {
  const T p = margin < 0 ? x : x < margin ? margin : x > 1 - margin ? 1 - margin : x;
  return logarithm(p / (1 - p));
}
SMALT_ELEMENTWISE(LogitGradient, floating, T g, T x, T margin) {
  const T low = max(margin, T{0});
  return x < low || x > 1 - low ? (margin < 0 ? not_a_number<T>() : 0) : g / (x * (1 - x));
}

// The terms of losses and norms, and their gradients.
SMALT_ELEMENTWISE(SmoothL1, floating, T a, T b, T width, T factor) {
  const T error = abs(a - b);
  return factor * (error < width ? error * error / (2 * width) : error - width / 2);
}
SMALT_ELEMENTWISE(SmoothL1Gradient, floating, T g, T a, T b, T width, T factor) {
  return g * factor * (a - b <= -width ? -1 : a - b >= width ? 1 : (a - b) / width);
}
SMALT_ELEMENTWISE(ScaledDifference, floating, T g, T a, T b, T factor) {
  return g * factor * (a - b);
}
SMALT_ELEMENTWISE(CrossEntropy, floating, T p, T q, T weight) {
  return weight *
         ((q - 1) * max(logarithm_of_one_plus(-p), T{-100}) - q * max(logarithm(p), T{-100}));
}
SMALT_ELEMENTWISE(CrossEntropyGradient, floating, T g, T p, T q, T weight, T factor) {
  return g * weight * factor * (p - q) / max(p * (1 - p), T{1e-12F});
}
SMALT_ELEMENTWISE(ScaledQuotient, floating, T a, T b, T divisor, T factor) {
  return factor * a * b / divisor;
}
// Unlike Relu, this drops a NaN. Of power 0, it is a step.
SMALT_ELEMENTWISE(Hinge, floating, T x, T own, T margin, T power, T counts) {
  const T excess = margin - own + x;
  return excess > 0 && counts != 0 ? (power == 0 ? 1 : power == 1 ? excess : excess * excess) : 0;
}
SMALT_ELEMENTWISE(Square, floating, T x) { return x * x; }
SMALT_ELEMENTWISE(AbsolutePower, floating, T x, T p) { return pow(abs(x), p); }

// Of a uniform `u`: a value from `low` on, which wraps around at `end`, and an exponential wait.
SMALT_ELEMENTWISE(Uniform, floating, T u, T low, T span, T end) {
  return low + u * span < end ? low + u * span : low;
}
SMALT_ELEMENTWISE(Wait, floating, T u, T mean) {
  return -mean * logarithm(max(u, kEpsilon<T> / 2));
}

// The steps of normalisation and dropout.
SMALT_ELEMENTWISE(Product3, any, T a, T b, T c) { return a * b * c; }
SMALT_ELEMENTWISE(SquaredDifference, floating, T a, T b) { return (a - b) * (a - b); }
SMALT_ELEMENTWISE(InverseDeviation, floating, T variance, T epsilon) {
  return 1 / sqrt(variance + epsilon);
}
SMALT_ELEMENTWISE(Normalize, floating, T x, T mean, T scale, T weight, T bias) {
  return (x - mean) * scale * weight + bias;
}

#undef SMALT_ELEMENTWISE

template <class... Arguments>
constexpr int count_arguments(float (* /*function*/)(Arguments...)) {
  return sizeof...(Arguments);
}
template <class Function>
inline constexpr int kArity = count_arguments(decltype(&Function::template at<float>){});

template <class Function, class T>
inline constexpr bool kTakes =
    is_real<T> ? Function::kDomain != Domain::integral
               : Function::kDomain != Domain::real && Function::kDomain != Domain::floating;

}  // namespace smalt::tensor
