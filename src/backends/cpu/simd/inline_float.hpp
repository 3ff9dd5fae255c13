// A float whose functions have no call and no branch, so that loops over them vectorise. They are
// good to a few roundings: of the result, or for sin and cos of 1.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::cpu {

class InlineFloat {
 public:
  static constexpr float kLargestAngle = 8192;

  InlineFloat() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): constants mix freely with variables.
  InlineFloat(float value) : value_(value) {}

  friend float primal(InlineFloat x) { return x.value_; }

  friend InlineFloat operator-(InlineFloat x) { return -x.value_; }
  friend InlineFloat operator+(InlineFloat a, InlineFloat b) { return a.value_ + b.value_; }
  friend InlineFloat operator-(InlineFloat a, InlineFloat b) { return a.value_ - b.value_; }
  friend InlineFloat operator*(InlineFloat a, InlineFloat b) { return a.value_ * b.value_; }
  friend InlineFloat operator/(InlineFloat a, InlineFloat b) { return a.value_ / b.value_; }
  friend InlineFloat sqrt(InlineFloat x) { return smalt::sqrt(x.value_); }

  friend InlineFloat exp(InlineFloat x) {
    const Exponential e(clamp(x.value_, -104.F, 89.F));
    // In two steps, since the power itself may be beyond a float.
    return (1 + e.excess) * power_of_two(e.doublings >> 1) *
           power_of_two(e.doublings - (e.doublings >> 1));
  }

  friend InlineFloat logistic(InlineFloat x) { return 1.F / (1.F + exp(-x)); }

  friend InlineFloat tanh(InlineFloat x) {
    const Exponential e(2 * min(abs(x.value_), 10.F));
    const float power = power_of_two(e.doublings);
    const float less_one = smalt::multiply_add(power, e.excess, power - 1);
    return copysign(less_one / (less_one + 2), x.value_);
  }

  // log(1 + y) is twice the inverse tanh of y / (2 + y).
  friend InlineFloat softplus(InlineFloat x) {
    const float y = exp(InlineFloat(-abs(x.value_))).value_;
    const float s = y / (2 + y);
    return max(x.value_, 0.F) +
           s * polynomial(s * s, 2, 2.F / 3, 2.F / 5, 2.F / 7, 2.F / 9, 2.F / 11, 2.F / 13);
  }

  // These two take angles up to kLargestAngle.
  friend InlineFloat sin(InlineFloat x) {
    const Angle a(x.value_);
    return a.sign * a.rest *
           polynomial(a.rest * a.rest, 1, -1.F / 6, 1.F / 120, -1.F / 5040, 1.F / 362880,
                      -1.F / 39916800, 1 / 6227020800.F);
  }
  friend InlineFloat cos(InlineFloat x) {
    const Angle a(x.value_);
    return a.sign * polynomial(a.rest * a.rest, 1, -0.5F, 1.F / 24, -1.F / 720, 1.F / 40320,
                               -1.F / 3628800, 1.F / 479001600);
  }

 private:
  static constexpr float kRounder = 0x1.8p23F;  // A sum with it has an integer in its low bits.

  // The coefficients start with the constant one. Taking two at a time halves the latency.
  static SMALT_INLINE float polynomial(float /*x*/, float only) { return only; }
  template <class... Rest>
  static SMALT_INLINE float polynomial(float x, float first, float second, Rest... rest) {
    const float pair = smalt::multiply_add(second, x, first);
    if constexpr (sizeof...(rest) == 0) {
      return pair;
    } else {
      return smalt::multiply_add(polynomial(x, rest...), x * x, pair);
    }
  }

  static SMALT_INLINE float power_of_two(i32 exponent) {
    return bit_cast<float>(static_cast<u32>(exponent + 127) << 23);
  }

  // e^x = 2^doublings * (1 + excess). Here and below, the leading parts of a constant are short
  // enough that their multiples are exact.
  struct Exponential {
    i32 doublings;
    float excess;

    SMALT_INLINE explicit Exponential(float x) {
      const float shifted = smalt::multiply_add(x, 1.44269504F, kRounder);
      const float count = shifted - kRounder;
      const float r =
          smalt::multiply_add(count, -3.19461849e-5F, smalt::multiply_add(count, -0x1.62ep-1F, x));
      doublings = static_cast<i16>(bit_cast<u32>(shifted));
      excess = r * polynomial(r, 1, 0.5F, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040);
    }
  };

  // x is `rest` and a number of half turns, each of which flips `sign`.
  struct Angle {
    float rest;
    float sign;

    SMALT_INLINE explicit Angle(float x) {
      const float shifted = x * 0.318309886F + kRounder;
      const float count = shifted - kRounder;
      rest = x - count * 0x1.92p1F - count * 0x1.fbp-11F - count * 6.27832957e-07F;
      sign = bit_cast<float>(bit_cast<u32>(shifted) << 31 | bit_cast<u32>(1.F));
    }
  };

  float value_;
};

}  // namespace smalt::cpu
