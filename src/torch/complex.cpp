// Operators on complex tensors. Elementwise ones have a kernel, products become a real product, and
// those that are linear over the reals run on each part in turn.
#include "complex.hpp"

#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/Resize.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/view_as_real_native.h>

#include <numbers>

#include "idioms.hpp"
#include "tensor/complex.hpp"

namespace smalt::shim {
namespace {

using F = ComplexFunction;

bool holds_complex(const c10::IValue& value) {
  if (value.isTensorList()) return std::ranges::any_of(value.toListRef(), holds_complex);
  return value.isTensor() ? value.toTensor().defined() && value.toTensor().is_complex()
                          : value.isComplexDouble();
}

// Even a conversion that changes nothing costs a dispatch.
at::Tensor resolved(const at::Tensor& tensor, ScalarType dtype) {
  if (tensor.scalar_type() == dtype && !tensor.is_conj()) return tensor;
  return tensor.to(dtype).resolve_conj();
}

at::Tensor part(const at::Tensor& complex, int which) {
  at::Tensor parts = at::native::view_as_real(resolved(complex, complex.scalar_type()));
  const std::size_t rank = complex.dim();
  parts.unsafeGetTensorImpl()->set_sizes_and_strides(complex.sizes(),
                                                     at::DimVector(parts.strides().slice(0, rank)),
                                                     parts.storage_offset() + which);
  return parts;
}

ScalarType promoted_type(c10::ArrayRef<c10::IValue> values) {
  at::native::ResultTypeState state;
  for (const c10::IValue& value : values) {
    state = value.isTensor() ? at::native::update_result_type_state(value.toTensor(), state)
                             : at::native::update_result_type_state(value.toScalar(), state);
  }
  return at::native::result_type(state);
}

// Computes in the precision of `dtype`, into `into` if that is given and has the dtype.
at::Tensor evaluated(const Call& call, F function, ScalarType dtype,
                     c10::ArrayRef<c10::IValue> inputs, const at::Scalar& factor = 1,
                     const at::Tensor* into = nullptr) {
  const ScalarType real = at::toOpMathType(c10::toRealValueType(dtype));
  const ScalarType stored = c10::isComplexType(dtype) ? c10::toComplexType(real) : real;
  const bool is_direct = into != nullptr && into->scalar_type() == stored;
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).add_owned_output(is_direct ? *into : at::Tensor());
  if (!is_direct) config.declare_static_dtype_and_device(stored, call.device());
  std::vector<ComplexOperand> operands;
  for (const c10::IValue& input : inputs) {
    if (!input.isTensor() || (input.toTensor().is_cpu() && input.toTensor().dim() == 0)) {
      const at::Scalar number = input.isTensor() ? input.toTensor().item() : input.toScalar();
      operands.push_back(
          {.is_complex = true, .constant = std::complex<double>(number.toComplexDouble())});
    } else {
      const at::Tensor& tensor = input.toTensor();
      config.add_owned_const_input(
          resolved(tensor, tensor.is_complex() ? c10::toComplexType(real) : real));
      operands.emplace_back();  // Filled in below, once the dimensions are merged.
    }
  }
  const at::TensorIterator walk = config.build();
  const auto operand_at = [&](int index) {
    const at::Tensor& tensor = walk.tensor(index);
    Tensor parts = call.parts(tensor);
    parts.sizes = dims_of(walk.shape());
    parts.strides = dims_of(walk.strides(index));
    for (int d = 0; d < parts.rank(); ++d) parts.strides[d] /= size_of(parts.dtype);
    return ComplexOperand{parts, tensor.is_complex()};
  };
  int next = 0;
  for (ComplexOperand& operand : operands) {
    if (!operand.is_complex) operand = operand_at(++next);
  }
  map_complex(call.queue(), function, operand_at(0), operands,
              std::complex<double>(factor.toComplexDouble()));
  return stored == dtype ? walk.output() : walk.output().to(dtype);
}

// The inputs are the first arguments, and then comes the factor, if there is one.
void apply_complex(Call& call, F function, int count) {
  TORCH_CHECK(!call.has("rounding_mode"), "complex numbers cannot be divided with rounding");
  const auto inputs = call.arguments().slice(0, count);
  ScalarType dtype = promoted_type(inputs);
  if (function == F::abs || function == F::angle) {
    dtype = c10::toRealValueType(dtype);
  } else if (!c10::isComplexType(dtype)) {  // Only the destination is complex.
    dtype = c10::toComplexType(c10::isFloatingType(dtype) ? dtype : at::kFloat);
  }
  const c10::IValue& given = call.has("alpha") ? call["alpha"] : call["value"];
  at::Scalar factor = given.isNone() ? 1 : given.toScalar();
  if (call.schema().name().starts_with("aten::sub")) factor = -factor;
  deliver(call, evaluated(call, function, dtype, inputs, factor, call.destination()));
}

template <F Function, int Count = 1>
void complex_elementwise(Call& call) {
  apply_complex(call, Function, Count);
}

template <F Function>
void complex_from_reals(Call& call) {
  const at::Tensor& first = call.arguments()[0].toTensor();
  const at::Tensor& second = call.arguments()[1].toTensor();
  TORCH_CHECK(first.is_floating_point() && first.dtype() == second.dtype() &&
                  first.dtype() != at::kBFloat16,
              "Expected both inputs to be Half, Float or Double tensors of one dtype, but got ",
              first.scalar_type(), " and ", second.scalar_type());
  TORCH_CHECK(call.destination()->dtype() == c10::toComplexType(first.scalar_type()),
              "Expected an out tensor for parts of ", first.scalar_type(), ", but got one of ",
              call.destination()->scalar_type());
  deliver(call, evaluated(call, Function, c10::toComplexType(first.scalar_type()), {first, second},
                          1, call.destination()));
}

void complex_power(Call& call) {
  const c10::IValue& exponent = call["exponent"];
  if (exponent.isTensor() || !exponent.toScalar().equal(2)) return apply_complex(call, F::pow, 2);
  deliver(call, evaluated(call, F::multiply, promoted_type(call.arguments().slice(0, 2)),
                          {call["self"], call["self"]}, 1, call.destination()));
}

void complex_comparison(Call& call) {
  const auto inputs = call.arguments().slice(0, 2);
  const bool is_whole = call.schema().name() == "aten::equal";
  if (is_whole && call.tensor().sizes() != call.tensor("other").sizes()) return call.give(false);
  const ScalarType real = at::toOpMathType(c10::toRealValueType(promoted_type(inputs)));
  const at::Tensor differs = evaluated(call, F::differ, real, inputs);
  if (is_whole) return call.give(!differs.any().item().toBool());
  deliver(call, call.schema().name().starts_with("aten::eq") ? differs.eq(0) : differs.ne(0));
}

// Calls the operator again, with each complex input changed. A complex out= tensor gets the result.
template <class Change>
c10::IValue called_again(const Call& call, ScalarType out, const Change& change) {
  torch::jit::Stack stack = call.arguments().vec();
  for (std::size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& declared = call.schema().arguments()[i];
    stack[i] =
        declared.is_out() ? empty_on(call.device(), {0}, out) : change(declared.name(), stack[i]);
  }
  call.handle().callBoxed(stack);
  return stack.at(0);
}

bool is_in_place(const Call& call) { return call.schema().name().ends_with('_'); }

// The complex type of the values that a call moves or adds.
ScalarType value_type(const Call& call) {
  if (call.has("dtype"))
    return c10::toComplexType(c10::toRealValueType(call["dtype"].toScalarType()));
  if (const at::Tensor* destination = call.destination();
      destination != nullptr && destination->is_complex()) {
    return destination->scalar_type();
  }
  std::vector<c10::IValue> values;
  for (const c10::IValue& value : call.arguments()) {
    if (value.isTensorList()) std::ranges::copy(value.toListRef(), std::back_inserter(values));
    if (value.isComplexDouble() || (value.isTensor() && value.toTensor().defined()))
      values.push_back(value);
  }
  return promoted_type(values);
}

// Whether an argument says where values go, rather than holding any.
bool names_places(std::string_view name) {
  constexpr std::array<std::string_view, 5> kPlaces{"index", "indices", "mask", "condition",
                                                    "repeats"};
  return std::ranges::count(kPlaces, name) > 0;
}

at::Tensor on_part(const Call& call, ScalarType dtype, int which) {
  constexpr std::array<std::string_view, 4> kNumbers{"value", "start", "end", "fill_value"};
  const ScalarType real = c10::toRealValueType(dtype);
  const auto change = [&](const std::string& name, const c10::IValue& value) -> c10::IValue {
    if (value.isNone() || names_places(name)) return value;
    if (name == "dtype") return real;
    if (value.isTensor()) return part(resolved(value.toTensor(), dtype), which);
    if (value.isTensorList()) {
      std::vector<at::Tensor> parts = value.toTensorVector();
      for (at::Tensor& tensor : parts) tensor = part(resolved(tensor, dtype), which);
      return parts;
    }
    if (std::ranges::count(kNumbers, name) == 0) return value;
    const c10::complex<double> number = value.toScalar().toComplexDouble();
    return which == 0 ? number.real() : number.imag();
  };
  return called_again(call, real, change).toTensor();
}

void complex_linear(Call& call) {
  const at::Tensor* written = call.destination();
  TORCH_CHECK(written == nullptr || written->is_complex(),
              "a complex value cannot be converted to type ", written->scalar_type());
  const ScalarType dtype = value_type(call);
  const at::Tensor real = on_part(call, dtype, 0);
  const at::Tensor imaginary = on_part(call, dtype, 1);
  if (is_in_place(call)) return call.give(call.tensor());
  deliver(call, evaluated(call, F::complex, dtype, {real, imaginary}, 1, call.destination()));
}

// An operator that only moves elements takes each complex64 as one word.
void complex_move(Call& call) {
  const at::Tensor* written = call.destination();
  bool has_words = true;
  const auto words_of = [&](const at::Tensor& tensor) {
    has_words &= tensor.scalar_type() == at::kComplexFloat && !tensor.is_conj() && !tensor.is_neg();
    return has_words ? tensor.view(at::kLong) : tensor;
  };
  torch::jit::Stack stack = call.arguments().vec();
  for (std::size_t i = 0; i < stack.size(); ++i) {
    if (names_places(call.schema().arguments()[i].name())) continue;
    if (stack[i].isTensor()) {
      stack[i] = words_of(stack[i].toTensor());
    } else if (stack[i].isTensorList()) {
      std::vector<at::Tensor> tensors = stack[i].toTensorVector();
      std::ranges::transform(tensors, tensors.begin(), words_of);
      stack[i] = tensors;
    }
  }
  if (!has_words) return complex_linear(call);
  call.handle().callBoxed(stack);
  const at::Tensor& words = stack.at(0).toTensor();
  if (written == nullptr) return call.give(words.view(at::kComplexFloat));
  // The view shares its storage, but was resized alone.
  if (written->sizes() != words.sizes()) {
    written->unsafeGetTensorImpl()->set_sizes_and_strides(words.sizes(), words.strides());
  }
  call.give(*written);
}

// Sums and means treat the parts as one more dimension.
void complex_total(Call& call) {
  const at::Tensor& x = call.tensor();
  const at::Tensor* written = call.destination();
  if (written == nullptr || written->dtype() != x.dtype() || written->is_conj() || x.dim() == 0 ||
      (call.has("dtype") && call["dtype"].toScalarType() != x.scalar_type())) {
    return complex_linear(call);
  }
  const Reduced reduced(call, x);
  const at::Tensor terms = resolved(x, x.scalar_type());
  reduce(call.queue(), Fold::sum, kFunction<Copy>, reduced.complex_result(x.scalar_type()),
         std::array{Input(call.parts(terms))}, name_has(call, "mean") ? reduced.count() : 1);
}

// A variance is the sum of the parts'.
void complex_spread(Call& call) {
  const ScalarType dtype = call.tensor().scalar_type();
  const at::Tensor real = on_part(call, dtype, 0);
  const at::Tensor imaginary = on_part(call, dtype, 1);
  deliver(call, call.schema().name() == "aten::var" ? real.add(imaginary) : real.hypot(imaginary));
}

// For operators that mind only whether a number is zero.
void complex_truth(Call& call) {
  const at::Tensor* destination = call.destination();
  const bool counts = destination != nullptr && destination->dtype() == at::kLong;
  const auto change = [](const std::string& /*name*/, const c10::IValue& value) -> c10::IValue {
    return value.isTensor() && holds_complex(value) ? value.toTensor().to(at::kBool) : value;
  };
  deliver(call, called_again(call, counts ? at::kLong : at::kBool, change).toTensor());
}

void complex_norm(Call& call) {
  const at::Tensor& self = call.tensor();
  const ScalarType real =
      c10::toRealValueType(call.has("dtype") ? call["dtype"].toScalarType() : self.scalar_type());
  const auto change = [&](const std::string& name, const c10::IValue& value) -> c10::IValue {
    return name == "self" ? self.abs() : name == "dtype" ? c10::IValue(real) : value;
  };
  deliver(call, called_again(call, real, change).toTensor());
}

// Of two matrices, or of two batches of them if the rank is 3.
at::Tensor product_of_parts(const Call& call, const at::Tensor& left, const at::Tensor& right,
                            int rank = 2) {
  const ScalarType dtype = left.scalar_type();
  TORCH_CHECK(dtype == right.scalar_type(),
              "a product's tensors must have the same dtype, but are ", dtype, " and ",
              right.scalar_type());
  TORCH_CHECK(left.dim() == rank && right.dim() == rank && left.size(-1) == right.size(-2) &&
                  (rank == 2 || left.size(0) == right.size(0)),
              call.schema().name(), ": these shapes cannot be multiplied");
  Dims sizes = dims_of(left.sizes());
  sizes[rank - 1] = right.size(-1);
  const at::Tensor* written = call.destination();
  const bool is_direct = written != nullptr && !call.has("beta") && written->dtype() == dtype &&
                         written->sizes() == sizes_of(sizes) && written->is_contiguous() &&
                         !written->is_conj() && !written->is_alias_of(left) &&
                         !written->is_alias_of(right);
  at::Tensor product = is_direct ? *written : empty_on(call.device(), sizes, dtype);
  const std::array factors{resolved(left, dtype), resolved(right, dtype)};
  const auto parts = [&](const at::Tensor& tensor) {
    return rank == 3 ? call.parts(tensor) : call.parts(tensor).with_unit(0);
  };
  multiply_complex(
      call.queue(), parts(product), parts(factors[0]), parts(factors[1]),
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
          at::Float32Precision::TF32);
  return product;
}

void complex_product(Call& call) {
  const std::string& name = call.schema().name();
  const bool adds = call.has("beta");
  const at::Tensor& left = call.arguments()[adds].toTensor();
  const at::Tensor& right = call.arguments()[adds + 1].toTensor();
  const auto is = [&](const char* word) { return name.find(word) != std::string::npos; };
  at::Tensor product;
  if (is("bmm")) {
    product = product_of_parts(call, left, right, 3);
    if (is("addbmm") && !is("baddbmm")) product = product.sum(0);
  } else if (is("mm")) {
    product = product_of_parts(call, left, right);
  } else if (is("addr")) {
    product = product_of_parts(call, left.unsqueeze(1), right.unsqueeze(0));
  } else if (is("mv")) {
    product = product_of_parts(call, left, right.unsqueeze(1)).squeeze(1);
  } else {
    TORCH_CHECK(left.dim() == 1 && left.sizes() == right.sizes() && left.dtype() == right.dtype(),
                name, " takes two vectors of one length and dtype, but got ", left.sizes(), " of ",
                left.scalar_type(), " and ", right.sizes(), " of ", right.scalar_type());
    product = (is("vdot") ? left.conj_physical() : left).mul(right).sum();
  }
  if (adds) {
    const at::Scalar beta = call["beta"].toScalar();
    const ScalarType dtype = product.scalar_type();
    if (!call["alpha"].toScalar().equal(1)) {
      product = evaluated(call, F::multiply, dtype, {product, call["alpha"]}, 1, &product);
    }
    if (!beta.equal(0)) product.add_(call.tensor(), beta);
  }
  deliver(call, product);
}

// Each part has half the variance.
void complex_normal(Call& call) {
  at::view_as_real(call.tensor())
      .normal_(call.real("mean"), call.real("std") / std::numbers::sqrt2,
               call["generator"].toOptional<at::Generator>());
  call.give(call.tensor());
}

void complex_uniform(Call& call) {
  at::view_as_real(call.tensor())
      .uniform_(call.real("from"), call.real("to"), call["generator"].toOptional<at::Generator>());
  call.give(call.tensor());
}

void complex_identity(Call& call) {
  const i64 rows = call.integer("n");
  const at::Tensor result = call.result({rows, call.has("m") ? call.integer("m") : rows},
                                        call.destination()->scalar_type());
  result.zero_().diagonal().fill_(1);
}

// A name stands for all its overloads and its in-place form.
const std::map<std::string, void (*)(Call&), std::less<>>& complex_bodies() {
  static const auto kBodies = [] {
    const Operator rows[] = {
        {"add sub", complex_elementwise<F::add, 2>},
        {"mul", complex_elementwise<F::multiply, 2>},
        {"div", complex_elementwise<F::divide, 2>},
        {"pow", complex_power},
        {"addcmul", complex_elementwise<F::add_product, 3>},
        {"addcdiv", complex_elementwise<F::add_quotient, 3>},
        {"lerp", complex_elementwise<F::lerp, 3>},
        {"logaddexp", complex_elementwise<F::logaddexp, 2>},
        {"sigmoid_backward", complex_elementwise<F::sigmoid_backward, 2>},
        {"tanh_backward", complex_elementwise<F::tanh_backward, 2>},
        {"conj_physical _conj_physical", complex_elementwise<F::conj>},
        {"abs", complex_elementwise<F::abs>},
        {"angle", complex_elementwise<F::angle>},
        {"sgn", complex_elementwise<F::sgn>},
        {"neg", complex_elementwise<F::neg>},
        {"reciprocal", complex_elementwise<F::reciprocal>},
        {"sqrt", complex_elementwise<F::sqrt>},
        {"rsqrt", complex_elementwise<F::rsqrt>},
        {"exp", complex_elementwise<F::exp>},
        {"exp2", complex_elementwise<F::exp2>},
        {"expm1", complex_elementwise<F::expm1>},
        {"log", complex_elementwise<F::log>},
        {"log2", complex_elementwise<F::log2>},
        {"log10", complex_elementwise<F::log10>},
        {"log1p", complex_elementwise<F::log1p>},
        {"sigmoid", complex_elementwise<F::sigmoid>},
        {"sinc", complex_elementwise<F::sinc>},
        {"sin", complex_elementwise<F::sin>},
        {"cos", complex_elementwise<F::cos>},
        {"tan", complex_elementwise<F::tan>},
        {"sinh", complex_elementwise<F::sinh>},
        {"cosh", complex_elementwise<F::cosh>},
        {"tanh", complex_elementwise<F::tanh>},
        {"asin", complex_elementwise<F::asin>},
        {"acos", complex_elementwise<F::acos>},
        {"atan", complex_elementwise<F::atan>},
        {"asinh", complex_elementwise<F::asinh>},
        {"acosh", complex_elementwise<F::acosh>},
        {"atanh", complex_elementwise<F::atanh>},
        {"eq ne equal", complex_comparison},
        {"all any count_nonzero logical_and logical_not logical_or logical_xor nonzero",
         complex_truth},
        {"linalg_vector_norm norm", complex_norm},
        {"var std", complex_spread},
        {"mm bmm addmm baddbmm addbmm addmv addr dot vdot", complex_product},
        {"normal_", complex_normal},
        {"uniform_", complex_uniform},
        {"eye", complex_identity},
        {"sum mean", complex_total},
        {"cat channel_shuffle embedding flip gather index index_copy index_select masked_scatter "
         "masked_select narrow_copy pixel_shuffle pixel_unshuffle roll take tril triu where",
         complex_move},
        {"_index_put_impl col2im constant_pad_nd cumsum im2col index_add index_fill linspace "
         "masked_fill nan_to_num put reflection_pad1d reflection_pad1d_backward reflection_pad2d "
         "reflection_pad2d_backward reflection_pad3d reflection_pad3d_backward replication_pad1d "
         "replication_pad1d_backward replication_pad2d replication_pad2d_backward "
         "replication_pad3d replication_pad3d_backward scatter scatter_add trace unfold_backward",
         complex_linear},
    };
    std::map<std::string, void (*)(Call&), std::less<>> bodies;
    for (const Operator& row : rows) {
      std::istringstream names(row.names);
      for (std::string name; names >> name;) {
        bodies["aten::" + name] = bodies["aten::" + name + "_"] = row.body;
      }
    }
    return bodies;
  }();
  return kBodies;
}

const Operators kComplexOperators{
    {"complex.out", complex_from_reals<F::complex>, Takes::anything},
    {"polar.out", complex_from_reals<F::polar>, Takes::anything},
};

}  // namespace

void deliver(Call& call, const at::Tensor& result) {
  const at::Tensor* destination = call.destination();
  if (destination == nullptr || destination->is_same(result)) return call.give(result);
  TORCH_CHECK(c10::canCast(result.scalar_type(), destination->scalar_type()), "result type ",
              result.scalar_type(), " can't be cast to the desired output type ",
              destination->scalar_type());
  if (destination->sizes() != result.sizes()) {
    TORCH_CHECK(!is_in_place(call), "output with shape ", destination->sizes(),
                " doesn't match the broadcast shape ", result.sizes());
    if (at::native::resize_output(*destination, result.sizes()) &&
        result.is_non_overlapping_and_dense()) {
      destination->unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides());
    }
  }
  call.give(destination->copy_(result));
}

bool run_complex(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto found = complex_bodies().find(op.schema().name());
  if (found == complex_bodies().end()) return false;
  Call call(op, *stack);
  const bool asks_for_complex =
      call.has("dtype") && c10::isComplexType(call["dtype"].toScalarType());
  if (!asks_for_complex && !std::ranges::any_of(call.arguments(), holds_complex)) return false;
  // A complex factor or a product would mix the parts.
  const bool multiplies = call["alpha"].isComplexDouble() ||
                          (call.has("reduce") && call["reduce"].toStringRef() != "add");
  if (found->second == complex_linear && multiplies) return false;
  found->second(call);
  call.finish();
  return true;
}

}  // namespace smalt::shim
