#include "elementwise.hpp"

namespace smalt::shim {
namespace {

Role role_of(std::string_view name, const c10::IValue& value) {
  if (value.isTensor()) return name == "condition" ? Role::factor : Role::operand;
  if (name == "self" || name == "other" || name == "x" || name == "n") return Role::operand;
  return name == "exponent" ? Role::limit : Role::factor;
}

i64 wrapped(i64 value, DType dtype) {
  const int spare = 64 - 8 * size_of(dtype);
  const u64 bits = static_cast<u64>(value) << spare;
  return dtype < DType::uint8 ? static_cast<i64>(bits) >> spare : static_cast<i64>(bits >> spare);
}

bool is_arithmetic(const Function& function) {
  static constexpr std::array kNumbers{kFunction<Add>.number,
                                       kFunction<Subtract>.number,
                                       kFunction<Multiply>.number,
                                       kFunction<Divide>.number,
                                       kFunction<FlooredQuotient>.number,
                                       kFunction<TruncatedQuotient>.number,
                                       kFunction<Power>.number};
  return std::ranges::count(kNumbers, function.number) > 0;
}

}  // namespace

Operands::Operands(Call& call, int count) : call_(call) {
  for (std::size_t i = 0; i < call.arguments().size() && std::ssize(values_) < count; ++i) {
    const c10::Argument& declared = call.schema().arguments()[i];
    const c10::IValue& value = call.arguments()[i];
    if (declared.is_out() || !(value.isTensor() || value.isScalar() || value.isUnsigned()))
      continue;
    add(value, role_of(declared.name(), value));
  }
}

void Operands::add(const c10::IValue& value, Role role) {
  values_.push_back({value, role});
  if (role == Role::factor) return;
  types_ = value.isTensor() ? at::native::update_result_type_state(value.toTensor(), types_)
                            : at::native::update_result_type_state(value.toScalar(), types_);
}

void Operands::apply(const Function& function, bool divides) {
  ScalarType common = common_type();
  const bool integral = c10::isIntegralType(common, true);
  if (integral && function.domain == Domain::real) common = c10::get_default_dtype_as_scalartype();
  TORCH_CHECK_NOT_IMPLEMENTED(
      function.domain != (integral ? Domain::floating : Domain::integral) && dtype_for(common),
      call_.schema().name(), " is not implemented for '", common, "'");
  c10::SmallVector<Input, kMaxInputs> inputs;
  Dims shape;
  const at::Tensor* first = nullptr;
  for (auto& [value, role] : values_) {
    inputs.push_back(input_for(value, role, common, function));
    shape = broadcast(shape, inputs.back().tensor.sizes);
    if (first == nullptr && inputs.back().source == Source::memory) first = &value.toTensor();
  }
  if (divides && integral && shape.product() > 0) {
    const c10::IValue& divisor = values_[1].value;
    TORCH_CHECK(
        divisor.isTensor() ? divisor.toTensor().all().item().toBool() : inputs[1].integer != 0,
        "ZeroDivisionError");
  }
  const ScalarType dtype = function.domain == Domain::predicate ? at::kBool : common;
  // In PyTorch, a function of one argument that keeps its type casts to no other.
  const bool casts =
      function.arity > 1 || function.domain == Domain::real || function.domain == Domain::predicate;
  const at::Tensor result =
      casts ? call_.castable_result(shape, dtype, first) : call_.result(shape, dtype, first);
  for (const auto& [value, role] : values_) {
    if (value.isTensor()) at::assert_no_partial_overlap(result, value.toTensor());
  }
  map(call_.queue(), function, call_.view(result), {inputs.data(), inputs.size()},
      compute_type(dtype_for(common).value_or(DType::int64)));
}

// Operands are rounded to the result's type first, except for a lone number in arithmetic.
Input Operands::input_for(c10::IValue& value, Role role, ScalarType common,
                          const Function& function) const {
  const bool integral = c10::isIntegralType(common, true);
  const bool keeps_numbers = !integral && is_arithmetic(function);
  if (value.isTensor() && value.toTensor().is_cpu() && value.toTensor().dim() == 0) {
    value = value.toTensor().item();
  }
  if (value.isTensor()) {
    const at::Tensor& given = value.toTensor();
    const bool is_count = keeps_numbers && given.dim() == 0 && !given.is_floating_point();
    if (role != Role::factor && !is_count && !widens(given.scalar_type(), common)) {
      value = given.to(common);
    }
    return call_.view(value.toTensor());
  }
  if (role != Role::operand) {  // As on CUDA, it need not fit in a 16-bit float.
    return constant(
        converted(value.toScalar(), integral || common == at::kDouble ? common : at::kFloat));
  }
  Input number = constant(value.toScalar());
  if (integral) return wrapped(number.integer, dtype_for(common).value_or(DType::int64));
  if (keeps_numbers) return number;
  const auto real = static_cast<float>(number.real);
  if (common == at::kHalf) return static_cast<double>(Half(real));
  return common == at::kBFloat16 ? static_cast<double>(BFloat16(real)) : number;
}

}  // namespace smalt::shim
