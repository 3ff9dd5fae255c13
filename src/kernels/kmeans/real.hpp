// Floating-point numbers taken apart, and pairs of them. Float32 jobs cannot lean on double,
// which some GPUs lack.
#pragma once

#include "smalt/kernel.hpp"

// For a long function with several callers. A GPU inlines it, so that its arguments stay in
// registers and constants fold. A CPU loses little by a call, and compiles it once. The second is
// for a loop that is unrolled only to keep an array in a GPU's registers.
#if defined(__CUDACC__) || defined(__SYCL_DEVICE_ONLY__)
#define SMALT_OUTLINED SMALT_INLINE
#define SMALT_UNROLL_ON_GPU SMALT_UNROLL
#elif defined(__clang__)
#define SMALT_OUTLINED __attribute__((noinline))
#define SMALT_UNROLL_ON_GPU
#else
#define SMALT_OUTLINED __attribute__((noinline, noclone))
#define SMALT_UNROLL_ON_GPU _Pragma("GCC unroll 1")
#endif

namespace smalt::kmeans {

template <class T>
struct Real;
template <>
struct Real<float> {
  using Bits = u32;
  static constexpr int kFractionBits = 23;
  static constexpr int kBias = 127;
  static constexpr float kEpsilon = 0x1p-23F;
};
template <>
struct Real<double> {
  using Bits = u64;
  static constexpr int kFractionBits = 52;
  static constexpr int kBias = 1023;
  static constexpr double kEpsilon = 0x1p-52;
};

// The exponent is brought within the normal range.
template <class T>
SMALT_INLINE T power_of_two(int exponent) {
  const int biased = clamp(exponent + Real<T>::kBias, 1, 2 * Real<T>::kBias);
  return bit_cast<T>(static_cast<typename Real<T>::Bits>(biased) << Real<T>::kFractionBits);
}

// The bits of |value|, which order as magnitudes do, with NaN above infinity.
template <class T>
SMALT_INLINE typename Real<T>::Bits magnitude_bits(T value) {
  return bit_cast<typename Real<T>::Bits>(value) << 1 >> 1;
}

// |value| = digits * 2^exponent. The default is 1.
struct Binary {
  u64 digits = 1;
  int exponent = 0;
  int negative = 0;
};

template <class T>
SMALT_INLINE Binary to_binary(T value) {
  constexpr int kFractionBits = Real<T>::kFractionBits;
  const auto bits = magnitude_bits(value);
  const int biased = max(static_cast<int>(bits >> kFractionBits), 1);
  return {bits - (static_cast<typename Real<T>::Bits>(biased - 1) << kFractionBits),
          biased - Real<T>::kBias - kFractionBits, value < 0 ? 1 : 0};
}

// The lowest 64 bits of digits * 2^shift, rounded down.
SMALT_INLINE u64 shifted(u64 digits, i64 shift) {
  const u64 moved = digits << (max(shift, i64{0}) & 63) >> (max(-shift, i64{0}) & 63);
  return abs(shift) < 64 ? moved : 0;
}

// The upper half of the product of two numbers below 2^62.
SMALT_INLINE u64 high_product(u64 a, u64 b) {
  constexpr u64 kLow = 0xffffffffU;
  const u64 middle =
      (a >> 32) * (b & kLow) + (b >> 32) * (a & kLow) + ((a & kLow) * (b & kLow) >> 32);
  return (a >> 32) * (b >> 32) + (middle >> 32);
}

// The lowest `width` bits of a.digits * b.digits * 2^shift, rounded down, with the product's sign.
template <class T>
SMALT_INLINE i64 product_window(Binary a, Binary b, int shift, int width) {
  u64 bits = shifted(a.digits * b.digits, shift);
  if constexpr (is_same<T, double>) {
    if (b.digits != 1) bits |= shifted(high_product(a.digits, b.digits), shift + 64);
  }
  const auto amount = static_cast<i64>(bits & ((u64{1} << width) - 1));
  return a.negative == b.negative ? amount : -amount;
}

// Of the leading bit, within the range where 2^-exponent is normal too.
template <class T>
SMALT_INLINE int leading_exponent(T value) {
  return min(to_binary(value).exponent + Real<T>::kFractionBits, Real<T>::kBias - 1);
}

// For exponents of up to twice T's range.
template <class T>
SMALT_INLINE T times_power_of_two(T value, int exponent) {
  return value * power_of_two<T>(exponent / 2) * power_of_two<T>(exponent - exponent / 2);
}

// A double-word number: the unevaluated sum high + low, which has twice T's precision.
template <class T>
struct Wide {
  T high;
  T low;

  // The TwoSum algorithm: a + b without error.
  static SMALT_INLINE Wide sum(T a, T b) {
    const T rounded = a + b;
    const T of_b = rounded - a;
    return {rounded, (a - (rounded - of_b)) + (b - of_b)};
  }

  SMALT_INLINE Wide operator+(Wide other) const {
    const Wide highs = sum(high, other.high);
    return normalised(highs.high, highs.low + (low + other.low));
  }
  SMALT_INLINE Wide operator-(Wide other) const { return *this + Wide{-other.high, -other.low}; }
  SMALT_INLINE void operator+=(Wide other) { *this = *this + other; }
  SMALT_INLINE void operator+=(T value) { *this = *this + Wide{value, 0}; }

  SMALT_INLINE Wide operator*(Wide other) const {
    const T product = high * other.high;
    const T error = fma(high, other.high, -product);
    return normalised(product, error + (high * other.low + low * other.high));
  }
  // Exact for a power of two.
  SMALT_INLINE Wide scaled(T factor) const { return {high * factor, low * factor}; }

  // Rounded to T.
  SMALT_INLINE T operator/(Wide divisor) const {
    const T estimate = high / divisor.high;
    return estimate + (*this - divisor * Wide{estimate, 0}).high / divisor.high;
  }

  SMALT_INLINE bool operator<(Wide other) const {
    return high < other.high || (high == other.high && low < other.low);
  }

  // The Fast2Sum algorithm: the same as sum(), if `large` is zero or not the smaller.
  static SMALT_INLINE Wide normalised(T large, T small) {
    const T rounded = large + small;
    return {rounded, small - (rounded - large)};
  }
};

// value * 2^exponent, for numbers that may lie beyond T's range.
template <class T>
struct Scaled {
  Wide<T> value;
  int exponent;

  // Brings the value near 1, where the operators need it.
  static SMALT_INLINE Scaled of(Wide<T> value, int exponent = 0) {
    const int top = leading_exponent(value.high);
    return {value.scaled(power_of_two<T>(-top)), value.high == 0 ? 0 : exponent + top};
  }

  SMALT_INLINE Scaled operator+(Scaled other) const {
    if (value.high == 0) return other;
    if (other.value.high == 0) return *this;
    const int top = max(exponent, other.exponent);
    return of(value.scaled(power_of_two<T>(exponent - top)) +
                  other.value.scaled(power_of_two<T>(other.exponent - top)),
              top);
  }
  SMALT_INLINE Scaled operator-(Scaled other) const {
    return *this + Scaled{other.value.scaled(-1), other.exponent};
  }
  SMALT_INLINE void operator+=(Scaled other) { *this = *this + other; }
  SMALT_INLINE Scaled operator*(Scaled other) const {
    return of(value * other.value, exponent + other.exponent);
  }
  SMALT_INLINE bool operator<(Scaled other) const { return (*this - other).value.high < 0; }

  // Rounded to T.
  SMALT_INLINE T root() const {
    return times_power_of_two(sqrt(value.high * power_of_two<T>(exponent & 1)), exponent >> 1);
  }
};

}  // namespace smalt::kmeans
