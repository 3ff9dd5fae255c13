// A float whose functions are the special function unit's approximations, with no branch. They are
// good to about 2^-16, which is enough for an activation that is then rounded to 11 digits or
// fewer.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::cuda {

class QuickFloat {
 public:
  QuickFloat() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): constants mix freely with variables.
  QuickFloat(float value) : value_(value) {}

  friend float primal(QuickFloat x) { return x.value_; }

  friend QuickFloat operator-(QuickFloat x) { return -x.value_; }
  friend QuickFloat operator+(QuickFloat a, QuickFloat b) { return a.value_ + b.value_; }
  friend QuickFloat operator-(QuickFloat a, QuickFloat b) { return a.value_ - b.value_; }
  friend QuickFloat operator*(QuickFloat a, QuickFloat b) { return a.value_ * b.value_; }
  friend QuickFloat operator/(QuickFloat a, QuickFloat b) { return a.value_ * rcp(b.value_); }

  friend QuickFloat sqrt(QuickFloat x) { return square_root(x.value_); }
  friend QuickFloat exp(QuickFloat x) { return ex2(x.value_ * kLog2OfE); }
  friend QuickFloat logistic(QuickFloat x) { return rcp(1 + ex2(x.value_ * -kLog2OfE)); }

  friend QuickFloat tanh(QuickFloat x) {
    const float y = fma(rcp(ex2(x.value_ * (2 * kLog2OfE)) + 1), -2.F, 1.F);
    return abs(x.value_) < kSmall ? x.value_ : y;
  }

  friend QuickFloat softplus(QuickFloat x) {
    const float y = ex2(abs(x.value_) * -kLog2OfE);
    return max(x.value_, 0.F) + (y < kSmall ? fma(-0.5F * y, y, y) : lg2(1 + y) * (1 / kLog2OfE));
  }

  friend QuickFloat sin(QuickFloat x) {
    return abs(x.value_) < kSmall ? x.value_ : sine(within_a_turn(x.value_));
  }
  friend QuickFloat cos(QuickFloat x) { return cosine(within_a_turn(x.value_)); }

 private:
  static constexpr float kLog2OfE = 1.44269504F;
  // The unit's error is absolute, so below this the first terms of a series are better.
  static constexpr float kSmall = 0x1p-7F;

#define SMALT_APPROXIMATE(name, instruction)              \
  static SMALT_INLINE float name(float x) {               \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                             \
  }
  SMALT_APPROXIMATE(rcp, "rcp")
  SMALT_APPROXIMATE(square_root, "sqrt")
  SMALT_APPROXIMATE(ex2, "ex2")
  SMALT_APPROXIMATE(lg2, "lg2")
  SMALT_APPROXIMATE(sine, "sin")
  SMALT_APPROXIMATE(cosine, "cos")
#undef SMALT_APPROXIMATE

  // The two constants add up to a turn, to twice a float's digits.
  static SMALT_INLINE float within_a_turn(float angle) {
    const float turns = rint(angle * 0.159154943F);
    return fma(turns, 1.74845560e-7F, fma(turns, -6.28318548F, angle));
  }

  float value_;
};

}  // namespace smalt::cuda
