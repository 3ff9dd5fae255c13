// The elementwise operators: a row for each function, and what some of them check or choose first.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/hardtanh.h>

#include "elementwise.hpp"

namespace smalt::shim {
namespace {

template <class F>
void dividing(Call& call) {
  Operands(call, 2).apply(kFunction<F>, true);
}

void divide(Call& call) {
  if (!call.has("rounding_mode")) return elementwise<Divide>(call);
  const std::string& mode = call["rounding_mode"].toStringRef();
  TORCH_CHECK(mode == "floor" || mode == "trunc",
              "div expected rounding_mode to be one of None, 'trunc', or 'floor' but found '", mode,
              "'");
  mode == "floor" ? dividing<FlooredQuotient>(call) : dividing<TruncatedQuotient>(call);
}

// The common exponents need no logarithm.
void power(Call& call) {
  if (call["exponent"].isTensor()) return elementwise<Power>(call);
  const double exponent = call.real("exponent");
  Operands operands(call, 2);
  if (operands.common_type() != call.tensor().scalar_type() ||
      (exponent != 1 && exponent != 2 && exponent != 3 && abs(exponent) != 0.5)) {
    return operands.apply(kFunction<Power>);
  }
  Operands base(call, 1);
  if (abs(exponent) == 0.5)
    return base.apply(exponent > 0 ? kFunction<Sqrt> : kFunction<InverseSqrt>);
  for (const int factor : {2, 3}) base.add(exponent >= factor ? call["self"] : c10::IValue(1));
  base.apply(kFunction<Product3>);
}

// PyTorch's versions differ on limits that an integer type cannot hold: they wrap around, are
// refused or have no effect. So `clamp` applies its CPU kernel to the two ends of the type.
template <class Clamping>
void clamp_integers(Call& call, ScalarType type, const Clamping& clamp) {
  const auto [least, most] = whole_numbers(dtype_for(type).value_or(DType::int64));
  const at::Tensor ends = at::detail::empty_cpu({2}, at::kLong);
  std::ranges::copy(std::array{least, most}, ends.mutable_data_ptr<i64>());
  const at::Tensor limits = clamp(ends.to(type));
  Operands operands(call, 0);
  operands.add(call.tensor().to(type), Role::operand);
  for (const int end : {0, 1}) operands.add(limits[end].item());
  operands.apply(kFunction<Clamp>);
}

void hardtanh(Call& call) {
  if (call.tensor().is_floating_point()) return elementwise<Clamp>(call);
  clamp_integers(call, call.tensor().scalar_type(), [&](const at::Tensor& ends) {
    return at::hardtanh(ends, call["min_val"].toScalar(), call["max_val"].toScalar());
  });
}

void clamp_between(Call& call) {
  const bool low = call.has("min");
  const bool high = call.has("max");
  TORCH_CHECK(low || high, "torch.clamp: At least one of 'min' or 'max' must not be None");
  Operands operands(call, 1);
  for (const char* limit : {"min", "max"}) {
    if (call.has(limit)) operands.add(call[limit], Role::limit);
  }
  if (c10::isIntegralType(operands.common_type(), false) && !call[low ? "min" : "max"].isTensor()) {
    return clamp_integers(call, operands.common_type(), [&](const at::Tensor& ends) {
      return ends.clamp(call["min"].toOptional<at::Scalar>(), call["max"].toOptional<at::Scalar>());
    });
  }
  operands.apply(low && high ? kFunction<Clamp> : low ? kFunction<Maximum> : kFunction<Minimum>);
}

void where(Call& call) {
  const ScalarType type = call.tensor("condition").scalar_type();
  TORCH_CHECK(type == at::kBool || type == at::kByte,
              "where expected condition to be a boolean tensor, but got a tensor with dtype ",
              type);
  elementwise<Where>(call);
}

void masked_fill(Call& call) {
  const at::Tensor& self = call.tensor();
  const c10::IValue& value = call["value"];
  TORCH_CHECK(call.tensor("mask").dtype() == at::kBool,
              "masked_fill_ only supports boolean masks, but got mask with dtype ",
              call.tensor("mask").dtype());
  TORCH_CHECK(!value.isTensor() || value.toTensor().dim() == 0,
              "masked_fill_ only supports a 0-dimensional value tensor");
  Operands operands(call, 0);
  operands.add(call["mask"]);
  operands.add(value.isTensor() ? c10::IValue(value.toTensor().to(self.scalar_type()))
                                : converted(value.toScalar(), self.scalar_type()));
  operands.add(self, Role::operand);
  operands.apply(kFunction<Where>);
}

template <class Exact, class Approximate>
void gelu(Call& call) {
  const std::string& form = call["approximate"].toStringRef();
  TORCH_CHECK(form == "none" || form == "tanh",
              "approximate argument must be either none or tanh.");
  form == "none" ? elementwise<Exact>(call) : elementwise<Approximate>(call);
}

void bitwise_not(Call& call) {
  call.tensor().dtype() == at::kBool ? elementwise<LogicalNot>(call)
                                     : elementwise<BitwiseNot>(call);
}

const Operators kElementwiseOperators{
    {"abs.out", elementwise<Abs>},
    {"acos", elementwise<Acos>},
    {"acosh", elementwise<Acosh>},
    {"add", elementwise<Add>, Takes::words},
    {"addcdiv", elementwise<AddQuotient>},
    {"addcmul", elementwise<AddProduct>},
    {"asin", elementwise<Asin>},
    {"asinh", elementwise<Asinh>},
    {"atan", elementwise<Atan>},
    {"atan2", elementwise<Atan2>},
    {"atanh", elementwise<Atanh>},
    {"bitwise_and", elementwise<BitwiseAnd>, Takes::words},
    {"bitwise_left_shift __lshift__ __ilshift__", elementwise<ShiftLeft>},
    {"bitwise_not", bitwise_not, Takes::words},
    {"bitwise_or", elementwise<BitwiseOr>, Takes::words},
    {"bitwise_right_shift __rshift__ __irshift__", elementwise<ShiftRight>},
    {"bitwise_xor", elementwise<BitwiseXor>, Takes::words},
    {"ceil", elementwise<Ceil>},
    {"clamp clamp_max clamp_min", clamp_between},
    {"copysign", elementwise<CopySign>},
    {"cos", elementwise<Cos>},
    {"cosh", elementwise<Cosh>},
    {"digamma", elementwise<Digamma>},
    {"div", divide},
    {"eq", elementwise<Equal>, Takes::words},
    {"erf", elementwise<Erf>},
    {"erfc", elementwise<Erfc>},
    {"erfinv", elementwise<InverseErf>},
    {"exp", elementwise<Exp>},
    {"exp2", elementwise<Exp2>},
    {"expm1", elementwise<Expm1>},
    {"floor", elementwise<Floor>},
    {"floor_divide", dividing<FlooredQuotient>},
    {"fmax", elementwise<MaximumNumber>},
    {"fmin", elementwise<MinimumNumber>},
    {"fmod", dividing<TruncatedRemainder>},
    {"frac", elementwise<Fraction>},
    {"gcd", elementwise<CommonDivisor>},
    {"ge", elementwise<GreaterEqual>},
    {"gelu", gelu<Gelu, TanhGelu>},
    {"gelu_backward", gelu<GeluGradient, TanhGeluGradient>},
    {"gt", elementwise<Greater>},
    {"hardtanh", hardtanh},
    {"hardtanh_backward", elementwise<ClampGradient>},
    {"heaviside", elementwise<Heaviside>},
    {"hypot", elementwise<Hypot>},
    {"i0 special_modified_bessel_i0", elementwise<BesselI0>},
    {"igamma", elementwise<LowerGamma>},
    {"igammac", elementwise<UpperGamma>},
    {"isnan", elementwise<IsNan>, Takes::words},
    {"lcm", elementwise<CommonMultiple>},
    {"le", elementwise<LessEqual>},
    {"leaky_relu", elementwise<LeakyRelu>},
    {"leaky_relu_backward", elementwise<LeakyReluGradient>},
    {"lerp", elementwise<Lerp>},
    {"lgamma", elementwise<LogGamma>},
    {"log", elementwise<Log>},
    {"log10", elementwise<Log10>},
    {"log1p", elementwise<Log1p>},
    {"log2", elementwise<Log2>},
    {"logaddexp", elementwise<LogAddExp>},
    {"logical_and", elementwise<LogicalAnd>, Takes::words},
    {"logical_not", elementwise<LogicalNot>, Takes::words},
    {"logical_or", elementwise<LogicalOr>, Takes::words},
    {"logical_xor", elementwise<LogicalXor>, Takes::words},
    {"lt", elementwise<Less>},
    {"masked_fill", masked_fill, Takes::words},
    {"maximum", elementwise<Maximum>},
    {"minimum", elementwise<Minimum>},
    {"mul", elementwise<Multiply>, Takes::words},
    {"ne", elementwise<NotEqual>, Takes::words},
    {"neg", elementwise<Negate>},
    {"pow", power},
    {"reciprocal", elementwise<Reciprocal>},
    {"relu", elementwise<Relu>},
    {"remainder", dividing<FlooredRemainder>},
    {"round.out", elementwise<Round>},
    {"rsqrt", elementwise<InverseSqrt>},
    {"sigmoid", elementwise<Sigmoid>},
    {"sigmoid_backward", elementwise<SigmoidGradient>},
    {"sign sgn", elementwise<Sign>},
    {"signbit", elementwise<SignBit>},
    {"silu", elementwise<Silu>},
    {"silu_backward", elementwise<SiluGradient>},
    {"sin", elementwise<Sin>},
    {"sinc", elementwise<Sinc>},
    {"sinh", elementwise<Sinh>},
    {"special_chebyshev_polynomial_t", elementwise<ChebyshevT>},
    {"special_chebyshev_polynomial_u", elementwise<ChebyshevU>},
    {"special_chebyshev_polynomial_v", elementwise<ChebyshevV>},
    {"special_chebyshev_polynomial_w", elementwise<ChebyshevW>},
    {"special_erfcx", elementwise<ScaledErfc>},
    {"special_hermite_polynomial_h", elementwise<HermiteH>},
    {"special_hermite_polynomial_he", elementwise<HermiteHe>},
    {"special_i0e", elementwise<ScaledBesselI0>},
    {"special_i1 special_modified_bessel_i1", elementwise<BesselI1>},
    {"special_i1e", elementwise<ScaledBesselI1>},
    {"special_laguerre_polynomial_l", elementwise<Laguerre>},
    {"special_legendre_polynomial_p", elementwise<Legendre>},
    {"special_ndtri", elementwise<NormalQuantile>},
    {"special_xlog1py", elementwise<XLog1pY>},
    {"special_zeta", elementwise<Zeta>},
    {"sqrt", elementwise<Sqrt>},
    {"sub", elementwise<Subtract>, Takes::words},
    {"tan", elementwise<Tan>},
    {"tanh", elementwise<Tanh>},
    {"tanh_backward", elementwise<TanhGradient>},
    {"threshold", elementwise<Threshold>},
    {"threshold_backward", elementwise<ThresholdGradient>},
    {"trunc", elementwise<Truncate>},
    {"where", where, Takes::words},
    {"xlogy", elementwise<XLogY>},
};

}  // namespace
}  // namespace smalt::shim
