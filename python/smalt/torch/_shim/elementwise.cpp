// Elementwise operators: PyTorch's rules for types and shapes, and a row for each function.
#include <ATen/ScalarOps.h>
#include <ATen/native/TypeProperties.h>

#include <set>

#include "call.hpp"

namespace smalt::shim {
namespace {

// A function's arguments, gathered from a call.
class Operands {
 public:
  // Takes the first `count` tensors and numbers.
  Operands(Call& call, int count) : call_(call) {
    for (std::size_t i = 0; i < call.arguments().size() && std::ssize(values_) < count; ++i) {
      const c10::Argument& declared = call.schema().arguments()[i];
      const c10::IValue& value = call.arguments()[i];
      if (declared.is_out() || !(value.isTensor() || value.isScalar())) continue;
      // Factors and limits such as alpha do not affect the result's type.
      static const std::set<std::string_view> kPromoting{"self", "other", "exponent", "min",
                                                         "max",  "x",     "n"};
      add(value,
          value.isTensor() ? declared.name() != "condition" : kPromoting.contains(declared.name()));
    }
  }

  void add(const c10::IValue& value, bool promotes = false) {
    values_.push_back({value, promotes});
    if (!promotes) return;
    types_ = value.isTensor() ? at::native::update_result_type_state(value.toTensor(), types_)
                              : at::native::update_result_type_state(value.toScalar(), types_);
  }

  ScalarType common_type() const { return at::native::result_type(types_); }

  void apply(const Function& function) {
    ScalarType common = common_type();
    const bool integral = c10::isIntegralType(common, true);
    if (integral && function.domain == Domain::real)
      common = c10::get_default_dtype_as_scalartype();
    TORCH_CHECK_NOT_IMPLEMENTED(
        function.domain != (integral ? Domain::floating : Domain::integral) && dtype_for(common),
        call_.schema().name(), " is not implemented for '", common, "'");
    c10::SmallVector<Input, kMaxInputs> inputs;
    Dims shape;
    const at::Tensor* first = nullptr;
    for (auto& [value, promotes] : values_) {
      inputs.push_back(input_for(value, promotes, common, function.domain));
      shape = broadcast(shape, inputs.back().tensor.sizes);
      if (first == nullptr && inputs.back().source == Source::memory) first = &value.toTensor();
    }
    const at::Tensor result =
        call_.result(shape, function.domain == Domain::predicate ? at::kBool : common, first);
    for (const auto& [value, promotes] : values_) {
      if (value.isTensor()) at::assert_no_partial_overlap(result, value.toTensor());
    }
    map(call_.queue(), function, call_.view(result), {inputs.data(), inputs.size()},
        compute_type(dtype_for(common).value_or(DType::int64)));
  }

 private:
  struct Value {
    c10::IValue value;
    bool promotes;
  };

  // An operand wider than the result is rounded to it first, except for a number in arithmetic.
  Input input_for(c10::IValue& value, bool promotes, ScalarType common, Domain domain) const {
    if (value.isTensor() && value.toTensor().is_cpu() && value.toTensor().dim() == 0) {
      value = value.toTensor().item();
    }
    if (!value.isTensor()) {
      Input number = constant(value.toScalar());
      if (domain != Domain::predicate) return number;
      const auto real = static_cast<float>(number.real);
      if (common == at::kHalf) return static_cast<double>(Half(real));
      return common == at::kBFloat16 ? static_cast<double>(BFloat16(real)) : number;
    }
    if (promotes && value.toTensor().scalar_type() != common &&
        c10::promoteTypes(value.toTensor().scalar_type(), common) != common) {
      value = value.toTensor().to(common);
    }
    return call_.view(value.toTensor());
  }

  Call& call_;
  c10::SmallVector<Value, kMaxInputs> values_;
  at::native::ResultTypeState types_;
};

template <class F>
void elementwise(Call& call) {
  Operands(call, kArity<F>).apply(kFunction<F>);
}

template <class F>
void dividing(Call& call) {
  Operands operands(call, 2);
  const c10::IValue& divisor = call["other"];
  if (c10::isIntegralType(operands.common_type(), true)) {
    TORCH_CHECK(
        divisor.isTensor() ? divisor.toTensor().all().item().toBool() : divisor.toScalar().toBool(),
        "ZeroDivisionError");
  }
  operands.apply(kFunction<F>);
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

void clamp_between(Call& call) {
  const bool low = call.has("min");
  const bool high = call.has("max");
  TORCH_CHECK(low || high, "torch.clamp: At least one of 'min' or 'max' must not be None");
  Operands operands(call, 1);
  for (const char* limit : {"min", "max"}) {
    if (call.has(limit)) operands.add(call[limit], true);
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
  operands.add(value.isTensor() ? value.toTensor().to(self.scalar_type())
                                : at::detail::scalar_tensor_static(value.toScalar(),
                                                                   self.scalar_type(), at::kCPU));
  operands.add(self, true);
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
    {"add", elementwise<Add>},
    {"addcdiv", elementwise<AddQuotient>},
    {"addcmul", elementwise<AddProduct>},
    {"asin", elementwise<Asin>},
    {"asinh", elementwise<Asinh>},
    {"atan", elementwise<Atan>},
    {"atan2", elementwise<Atan2>},
    {"atanh", elementwise<Atanh>},
    {"bitwise_and", elementwise<BitwiseAnd>},
    {"bitwise_left_shift __lshift__ __ilshift__", elementwise<ShiftLeft>},
    {"bitwise_not", bitwise_not},
    {"bitwise_or", elementwise<BitwiseOr>},
    {"bitwise_right_shift __rshift__ __irshift__", elementwise<ShiftRight>},
    {"bitwise_xor", elementwise<BitwiseXor>},
    {"ceil", elementwise<Ceil>},
    {"clamp clamp_max clamp_min", clamp_between},
    {"copysign", elementwise<CopySign>},
    {"cos", elementwise<Cos>},
    {"cosh", elementwise<Cosh>},
    {"digamma", elementwise<Digamma>},
    {"div", divide},
    {"eq", elementwise<Equal>},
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
    {"hardtanh", elementwise<Clamp>},
    {"hardtanh_backward", elementwise<ClampGradient>},
    {"heaviside", elementwise<Heaviside>},
    {"hypot", elementwise<Hypot>},
    {"i0 special_modified_bessel_i0", elementwise<BesselI0>},
    {"igamma", elementwise<LowerGamma>},
    {"igammac", elementwise<UpperGamma>},
    {"isnan", elementwise<IsNan>},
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
    {"logical_and", elementwise<LogicalAnd>},
    {"logical_not", elementwise<LogicalNot>},
    {"logical_or", elementwise<LogicalOr>},
    {"logical_xor", elementwise<LogicalXor>},
    {"lt", elementwise<Less>},
    {"masked_fill", masked_fill},
    {"maximum", elementwise<Maximum>},
    {"minimum", elementwise<Minimum>},
    {"mul", elementwise<Multiply>},
    {"ne", elementwise<NotEqual>},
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
    {"sub", elementwise<Subtract>},
    {"tan", elementwise<Tan>},
    {"tanh", elementwise<Tanh>},
    {"tanh_backward", elementwise<TanhGradient>},
    {"threshold", elementwise<Threshold>},
    {"threshold_backward", elementwise<ThresholdGradient>},
    {"trunc", elementwise<Truncate>},
    {"where", where},
    {"xlogy", elementwise<XLogY>},
};

}  // namespace
}  // namespace smalt::shim
