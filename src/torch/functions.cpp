// The elementwise operators: a row for each function, and what some of them check or choose first.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/pow.h>

#include "elementwise.hpp"
#include "idioms.hpp"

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

// The function of the first tensor, or the first two, and then of these settings.
template <class F, class... Settings>
void apply_with(Call& call, const Settings&... settings) {
  Operands operands(call, kArity<F> - sizeof...(settings));
  (operands.add(settings), ...);
  operands.apply(kFunction<F>);
}

template <class F, int... Settings>
void with_settings(Call& call) {
  apply_with<F>(call, Settings...);
}

template <class F>
void with_margin(Call& call) {
  apply_with<F>(call, call.real("eps", -1));
}

void subtract_from(Call& call) {
  TORCH_CHECK(call.tensor().dtype() != at::kBool && call.tensor("other").dtype() != at::kBool,
              "Subtraction, the `-` operator, with a bool tensor is not supported");
  Operands operands(call, 0);
  for (const char* name : {"other", "self"}) operands.add(call[name], Role::operand);
  operands.add(call["alpha"]);
  operands.apply(kFunction<Subtract>);
}

void hard_shrink(Call& call) {
  Operands operands(call, 1);
  operands.add(call["self"], Role::operand);
  operands.add(call["lambd"]);
  operands.apply(kFunction<ShrinkGradient>);
}

// Only the CPU's backward kernel reads the second result.
void log_sigmoid(Call& call) {
  apply_with<Softplus>(call, -1, 40);
  call.result({0}, call.tensor().scalar_type());
}

void prelu_backward(Call& call) {
  elementwise<LeakyReluGradient>(call);
  Operands operands(call, 0);
  operands.add(call["self"], Role::operand);
  operands.add(0);
  operands.add(call.tensor().mul(call.tensor("grad_output")), Role::operand);
  operands.apply(kFunction<WhereAtMost>);
}

void gated_linear_unit(Call& call) {
  require_floating(call, call.tensor());
  const Tensor x = call.input();
  const int dim = call.dim(call.tensor());
  TORCH_CHECK(x.rank() > 0 && x.sizes[dim] % 2 == 0, "glu halves dimension ", dim,
              ", which must be even, but the input is ", x.sizes);
  const auto half = [&](const Tensor& whole, int which) {
    return whole.narrowed(dim, which * x.sizes[dim] / 2, x.sizes[dim] / 2);
  };
  const bool backward = call.has("grad_output");
  const Tensor result =
      call.view(call.result((backward ? x : half(x, 0)).sizes, call.tensor().scalar_type()));
  if (!backward) return map<Gate>(call.queue(), result, half(x, 0), half(x, 1));
  map<Gate>(call.queue(), half(result, 0), call.input("grad_output"), half(x, 1));
  map<GateGradient>(call.queue(), half(result, 1), call.input("grad_output"), half(x, 0),
                    half(x, 1));
}

void copy_of(Call& call) {
  copy(call.queue(), call.view(call.result_like(call.tensor())), call.input());
}

void replace_non_finite(Call& call) {
  const ScalarType type = call.tensor().scalar_type();
  if (!c10::isFloatingType(type)) return copy_of(call);
  const double largest = type == at::kHalf       ? 65504
                         : type == at::kBFloat16 ? 0x1.fep127
                         : type == at::kFloat    ? std::numeric_limits<float>::max()
                                                 : std::numeric_limits<double>::max();
  apply_with<ReplaceNonFinite>(call, call.real("nan"), call.real("posinf", largest),
                               call.real("neginf", -largest));
}

template <int Sign>
void is_infinite(Call& call) {
  const Tensor result = call.view(call.result(call.input().sizes, at::kBool, &call.tensor()));
  if (!call.tensor().is_floating_point()) return copy(call.queue(), result, false);
  map<Equal>(call.queue(), result, call.input(), Sign * infinity<double>());
}

void round_to_decimals(Call& call) {
  const double scale = std::pow(10.0, std::abs(call.real("decimals")));
  call.integer("decimals") < 0 ? apply_with<RoundScaled>(call, 1, scale)
                               : apply_with<RoundScaled>(call, scale, 1);
}

void polygamma(Call& call) {
  const auto order = static_cast<double>(call.integer("n"));
  TORCH_CHECK(order >= 0, "polygamma(n, x) does not support negative n.");
  Operands operands(call, 0);
  operands.add(call["self"], Role::operand);
  if (order == 0) return operands.apply(kFunction<Digamma>);
  operands.add(order);
  operands.add(std::pow(-1, order + 1) *
               std::min<double>(std::tgamma(order + 1), call.tensor().dtype() == at::kDouble
                                                            ? infinity<double>()
                                                            : std::numeric_limits<float>::max()));
  operands.apply(kFunction<Polygamma>);
}

// An argument as a tensor of this type on the device. It may be a number on the host.
Tensor operand_as(const Call& call, std::string_view name, ScalarType dtype) {
  const at::Tensor& given = call.tensor(name);
  const DType type = dtype_for(dtype).value_or(DType::float32);
  if (given.is_cpu() && given.dim() == 0) return filled(call, type, {}, constant(given.item()));
  return given.dtype() == dtype ? call.view(given) : densely(call.queue(), call.view(given), type);
}

void next_after(Call& call) {
  const ScalarType dtype = Operands(call, 2).common_type();
  TORCH_CHECK_NOT_IMPLEMENTED(c10::isFloatingType(dtype), "nextafter is not implemented for ",
                              dtype);
  std::array<Tensor, 3> tensors{operand_as(call, "self", dtype), operand_as(call, "other", dtype)};
  tensors[2] =
      call.view(call.castable_result(broadcast(tensors[0].sizes, tensors[1].sizes), dtype));
  const int bits = 8 * size_of(tensors[0].dtype);
  const int fraction_bits = dtype == at::kHalf       ? 10
                            : dtype == at::kBFloat16 ? 7
                            : bits == 32             ? 23
                                                     : 52;
  for (Tensor& words : tensors)
    words.dtype = bits == 16 ? DType::uint16 : bits == 32 ? DType::uint32 : DType::int64;
  const u64 sign = u64{1} << (bits - 1);
  map<NextAfter>(call.queue(), tensors[2], tensors[0], tensors[1], sign,
                 sign - (u64{1} << fraction_bits));
}

void split_exponent(Call& call) {
  const at::Tensor& x = call.tensor();
  TORCH_CHECK(x.is_floating_point(), "torch.frexp() only supports floating-point dtypes");
  const Tensor mantissas = call.view(call.result_like(x));
  const Tensor exponents = call.view(call.result(mantissas.sizes, at::kInt, &x));
  map<BinaryExponent>(call.queue(), exponents, call.input());
  map<ScaleByOctaves>(call.queue(), mantissas, call.input(),
                      mapped<Negate>(call, DType::int32, exponents));
}

// PyTorch's own version has a kernel for integer exponents that it cannot find here.
void scale_by_exponent(Call& call) {
  const at::Tensor& x = call.tensor();
  const at::Tensor& exponent = call.tensor("other");
  const bool is_whole = x.is_floating_point() && !exponent.is_floating_point();
  Operands operands(call, 1);
  if (is_whole) {
    operands.add(exponent);
  } else {
    operands.add(at::pow(2.0, exponent), Role::operand);
  }
  operands.apply(is_whole ? kFunction<ScaleByOctaves> : kFunction<Multiply>);
}

void log_multivariate_gamma(Call& call) {
  const at::Tensor values = call.tensor().mvlgamma(call.integer("p"));
  copy(call.queue(), call.view(call.castable_result(dims_of(values.sizes()), values.scalar_type())),
       call.view(values));
}

const Operators kElementwiseOperators{
    {"_prelu_kernel.", elementwise<LeakyRelu>},
    {"_prelu_kernel_backward.", prelu_backward},
    {"abs.out", elementwise<Abs>},
    {"acos", elementwise<Acos>},
    {"acosh", elementwise<Acosh>},
    {"add", elementwise<Add>, Takes::words},
    {"addcdiv", elementwise<AddQuotient>},
    {"addcmul", elementwise<AddProduct>},
    {"angle", elementwise<Angle>},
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
    {"conj_physical.out", copy_of},
    {"copysign", elementwise<CopySign>},
    {"cos", elementwise<Cos>},
    {"cosh", elementwise<Cosh>},
    {"digamma", elementwise<Digamma>},
    {"div", divide},
    {"elu", elementwise<Elu>},
    {"elu_backward", elementwise<EluGradient>},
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
    {"frexp", split_exponent},
    {"gcd", elementwise<CommonDivisor>},
    {"ge", elementwise<GreaterEqual>},
    {"gelu", gelu<Gelu, TanhGelu>},
    {"gelu_backward", gelu<GeluGradient, TanhGeluGradient>},
    {"glu glu_backward", gated_linear_unit},
    {"gt", elementwise<Greater>},
    {"hardshrink", hard_shrink},
    {"hardshrink_backward softshrink_backward", elementwise<ShrinkGradient>},
    {"hardsigmoid", elementwise<HardSigmoid>},
    {"hardsigmoid_backward", elementwise<HardSigmoidGradient>},
    {"hardswish", elementwise<HardSwish>},
    {"hardswish_backward", elementwise<HardSwishGradient>},
    {"hardtanh", hardtanh},
    {"hardtanh_backward", elementwise<ClampGradient>},
    {"heaviside", elementwise<Heaviside>},
    {"hypot", elementwise<Hypot>},
    {"i0 special_modified_bessel_i0", elementwise<BesselI0>},
    {"igamma", elementwise<LowerGamma>},
    {"igammac", elementwise<UpperGamma>},
    {"isnan", elementwise<IsNan>, Takes::words},
    {"isneginf", is_infinite<-1>},
    {"isposinf", is_infinite<1>},
    {"lcm", elementwise<CommonMultiple>},
    {"ldexp.Tensor ldexp.out ldexp_.", scale_by_exponent},
    {"le", elementwise<LessEqual>},
    {"leaky_relu", elementwise<LeakyRelu>},
    {"leaky_relu_backward", elementwise<LeakyReluGradient>},
    {"lerp", elementwise<Lerp>},
    {"lgamma", elementwise<LogGamma>},
    {"log", elementwise<Log>},
    {"log10", elementwise<Log10>},
    {"log1p", elementwise<Log1p>},
    {"log2", elementwise<Log2>},
    {"log_sigmoid_backward", with_settings<SoftplusGradient, -1, 40>},
    {"log_sigmoid_forward", log_sigmoid},
    {"logaddexp", elementwise<LogAddExp>},
    {"logaddexp2", elementwise<LogAddExp2>},
    {"logical_and", elementwise<LogicalAnd>, Takes::words},
    {"logical_not", elementwise<LogicalNot>, Takes::words},
    {"logical_or", elementwise<LogicalOr>, Takes::words},
    {"logical_xor", elementwise<LogicalXor>, Takes::words},
    {"logit", with_margin<Logit>},
    {"logit_backward", with_margin<LogitGradient>},
    {"lt", elementwise<Less>},
    {"masked_fill", masked_fill, Takes::words},
    {"maximum", elementwise<Maximum>},
    {"minimum", elementwise<Minimum>},
    {"mish", elementwise<Mish>},
    {"mish_backward", elementwise<MishGradient>},
    {"mul", elementwise<Multiply>, Takes::words},
    {"mvlgamma.out", log_multivariate_gamma},
    {"nan_to_num", replace_non_finite},
    {"ne", elementwise<NotEqual>, Takes::words},
    {"neg", elementwise<Negate>},
    {"nextafter", next_after},
    {"polygamma", polygamma},
    {"pow", power},
    {"reciprocal", elementwise<Reciprocal>},
    {"relu", elementwise<Relu>},
    {"remainder", dividing<FlooredRemainder>},
    {"round.decimals_out", round_to_decimals},
    {"round.out", elementwise<Round>},
    {"rsqrt", elementwise<InverseSqrt>},
    {"rsub.Tensor", subtract_from},
    {"sigmoid", elementwise<Sigmoid>},
    {"sigmoid_backward", elementwise<SigmoidGradient>},
    {"sign sgn", elementwise<Sign>},
    {"signbit", elementwise<SignBit>},
    {"silu", elementwise<Silu>},
    {"silu_backward. silu_backward", elementwise<SiluGradient>},
    {"sin", elementwise<Sin>},
    {"sinc", elementwise<Sinc>},
    {"sinh", elementwise<Sinh>},
    {"softplus", elementwise<Softplus>},
    {"softplus_backward", elementwise<SoftplusGradient>},
    {"softshrink", elementwise<SoftShrink>},
    {"special_airy_ai", elementwise<Airy>},
    {"special_bessel_j0", with_settings<BesselJ, 0>},
    {"special_bessel_j1", with_settings<BesselJ, 1>},
    {"special_bessel_y0", with_settings<BesselY, 0>},
    {"special_bessel_y1", with_settings<BesselY, 1>},
    {"special_chebyshev_polynomial_t", with_settings<Chebyshev, 1, 0, 0>},
    {"special_chebyshev_polynomial_u", with_settings<Chebyshev, 2, 0, 0>},
    {"special_chebyshev_polynomial_v", with_settings<Chebyshev, 2, -1, 0>},
    {"special_chebyshev_polynomial_w", with_settings<Chebyshev, 2, 1, 0>},
    {"special_entr", elementwise<Entropy>},
    {"special_erfcx", elementwise<ScaledErfc>},
    {"special_hermite_polynomial_h", elementwise<HermiteH>},
    {"special_hermite_polynomial_he", elementwise<HermiteHe>},
    {"special_i0e", elementwise<ScaledBesselI0>},
    {"special_i1 special_modified_bessel_i1", elementwise<BesselI1>},
    {"special_i1e", elementwise<ScaledBesselI1>},
    {"special_laguerre_polynomial_l", elementwise<Laguerre>},
    {"special_legendre_polynomial_p", elementwise<Legendre>},
    {"special_log_ndtr", elementwise<LogNormalTail>},
    {"special_modified_bessel_k0", with_settings<BesselK, 0, 0>},
    {"special_modified_bessel_k1", with_settings<BesselK, 1, 0>},
    {"special_ndtri", elementwise<NormalQuantile>},
    {"special_scaled_modified_bessel_k0", with_settings<BesselK, 0, 1>},
    {"special_scaled_modified_bessel_k1", with_settings<BesselK, 1, 1>},
    {"special_shifted_chebyshev_polynomial_t", with_settings<Chebyshev, 1, 0, 1>},
    {"special_shifted_chebyshev_polynomial_u", with_settings<Chebyshev, 2, 0, 1>},
    {"special_shifted_chebyshev_polynomial_v", with_settings<Chebyshev, 2, -1, 1>},
    {"special_shifted_chebyshev_polynomial_w", with_settings<Chebyshev, 2, 1, 1>},
    {"special_spherical_bessel_j0", elementwise<SphericalBessel>},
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
