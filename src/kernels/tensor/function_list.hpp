// A kernel that was compiled ahead of time is told its function by a place in this list.
#pragma once

#include "kernels/tensor/functions.hpp"

namespace smalt::tensor {

template <class... Functions>
struct FunctionList {
  template <class Function>
  static constexpr int number_of() {
    static_assert((is_same<Function, Functions> || ...), "add this function to AllFunctions");
    int number = 0;
    static_cast<void>(((is_same<Function, Functions> || (++number, false)) || ...));
    return number;
  }

  // Calls `body` with a value of that function's type. Compilers make one jump of this.
  template <class Body>
  static SMALT_INLINE void with_function(int number, const Body& body) {
    static_cast<void>(((number-- == 0 && (body(Functions{}), true)) || ...));
  }
};

// clang-format off
using AllFunctions = FunctionList<
    Copy, Add, Subtract, Multiply, Divide, Negate, Abs, Sign, AddProduct, AddQuotient, Combine,
    Lerp, Power, Ceil, Floor, Round, Truncate, Fraction, TruncatedQuotient, TruncatedRemainder,
    FlooredRemainder, FlooredQuotient, Maximum, Minimum, MaximumNumber, MinimumNumber, Clamp, Where,
    Heaviside, ReplaceNonFinite, WhereAtMost, Equal, NotEqual, Less, LessEqual, Greater,
    GreaterEqual, Same, BothWithin, IsNan, IsNonzero, LogicalNot, LogicalAnd, LogicalOr, LogicalXor,
    SignBit, BitwiseNot, BitwiseAnd, BitwiseOr, BitwiseXor, ShiftLeft, ShiftRight, CommonDivisor,
    CommonMultiple, Mirror, NextAfter, Reciprocal, Sqrt, InverseSqrt, Exp, Exp2, Expm1, Log, Log2,
    Log10, Log1p, Sin, Cos, Tan, Asin, Acos, Atan, Atan2, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh,
    Sinc, Hypot, CopySign, XLogY, XLog1pY, LogAddExp, LogAddExp2, Angle, RoundScaled,
    ScaleByOctaves, BinaryExponent, Erf, Erfc, ScaledErfc, InverseErf, NormalQuantile, LogGamma,
    Digamma, Zeta, LowerGamma, UpperGamma, ScaledBesselI0, ScaledBesselI1, BesselI0, BesselI1,
    BesselJ, BesselY, BesselK, SphericalBessel, Airy, Polygamma, LogNormalTail, Entropy, Chebyshev,
    HermiteH, HermiteHe, Laguerre, Legendre, Relu, Threshold, ThresholdGradient, ClampGradient,
    LeakyRelu, LeakyReluGradient, Sigmoid, SigmoidGradient, TanhGradient, Silu, SiluGradient, Gelu,
    GeluGradient, TanhGelu, TanhGeluGradient, Elu, EluGradient, Gate, GateGradient, HardSigmoid,
    HardSigmoidGradient, HardSwish, HardSwishGradient, SoftShrink, ShrinkGradient, Softplus,
    SoftplusGradient, Mish, MishGradient, Logit, LogitGradient, SmoothL1, SmoothL1Gradient,
    ScaledDifference, CrossEntropy, CrossEntropyGradient, ScaledQuotient, Hinge, Square,
    AbsolutePower, Uniform, Wait, Product3, SquaredDifference, InverseDeviation, Normalize>;
// clang-format on

}  // namespace smalt::tensor
