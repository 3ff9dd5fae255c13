// The _foreach_ operators that optimizers call, with one launch for many tensors.
#include "call.hpp"

namespace smalt::shim {
namespace {

Tensor flattened(const at::Tensor& tensor) {
  const Tensor view = view_of(tensor);
  return Tensor::dense(view.data, view.dtype, {view.count()});
}

// Whether the two are dense floating tensors whose elements correspond in memory.
bool lies_like(const at::Tensor& tensor, const at::Tensor& first) {
  return tensor.device() == first.device() && tensor.dtype() == first.dtype() &&
         tensor.is_floating_point() && tensor.layout() == at::kStrided && !tensor.is_neg() &&
         tensor.sizes() == first.sizes() && tensor.is_non_overlapping_and_dense() &&
         (tensor.strides() == first.strides() || (tensor.is_contiguous() && first.is_contiguous()));
}

// Each tensor's inputs in turn. Empty if a call needs promotion, broadcasting or an error message.
std::vector<Input> inputs_for_each(const Call& call, int arity) {
  const c10::ArrayRef<c10::IValue> firsts = call["self"].toListRef();
  std::vector<Input> inputs;
  inputs.reserve(firsts.size() * arity);
  for (std::size_t i = 0; i < firsts.size(); ++i) {
    const at::Tensor& first = firsts[i].toTensor();
    if (first.device() != call.device()) return {};
    for (const c10::IValue& argument : call.arguments()) {
      if (argument.isList() && argument.toListRef().size() != firsts.size()) return {};
      const c10::IValue& value = argument.isList() ? argument.toListRef()[i] : argument;
      if (argument.isList() && value.isTensor() && lies_like(value.toTensor(), first)) {
        inputs.emplace_back(flattened(value.toTensor()));
      } else if (value.isDouble() || value.isInt()) {
        inputs.push_back(constant(value.toScalar()));
      } else {
        return {};
      }
    }
    inputs.resize((i + 1) * arity, 1);  // An absent alpha.
  }
  return inputs;
}

void apply_to_each(Call& call, const Function& function) {
  const std::vector<Input> inputs = inputs_for_each(call, function.arity);
  if (inputs.empty()) return call.run_cpu_kernel();  // Which calls our operator for each tensor.
  const bool in_place = call.schema().returns().empty();
  c10::List<at::Tensor> made;
  std::vector<Tensor> results;
  for (const c10::IValue& value : call["self"].toListRef()) {
    const at::Tensor& first = value.toTensor();
    if (in_place) {
      first.unsafeGetTensorImpl()->bump_version();
    } else {
      made.push_back(first.new_empty_strided(first.sizes(), first.strides()));
    }
    results.push_back(flattened(in_place ? first : made.get(made.size() - 1)));
  }
  map_each(call.queue(), function, results, inputs);
  if (!in_place) call.give(made);
}

template <class F>
void for_each(Call& call) {
  apply_to_each(call, kFunction<F>);
}

// A name's functional and in-place forms, with each kind of last argument.
#define SMALT_FORMS(name, overload) \
  "_foreach_" name "." overload " _foreach_" name "_." overload " "
#define SMALT_NUMBERS(name) SMALT_FORMS(name, "Scalar") SMALT_FORMS(name, "ScalarList")
#define SMALT_LISTS(name) SMALT_NUMBERS(name) SMALT_FORMS(name, "List")
const Operators kForeachOperators{
    {SMALT_LISTS("add"), for_each<Add>},
    {SMALT_NUMBERS("addcdiv"), for_each<AddQuotient>},
    {SMALT_NUMBERS("addcmul"), for_each<AddProduct>},
    {SMALT_LISTS("div"), for_each<Divide>},
    {SMALT_LISTS("lerp"), for_each<Lerp>},
    {SMALT_LISTS("maximum"), for_each<Maximum>},
    {SMALT_LISTS("mul"), for_each<Multiply>},
    {SMALT_FORMS("neg", ""), for_each<Negate>},
    {SMALT_FORMS("sqrt", ""), for_each<Sqrt>},
    {SMALT_LISTS("sub"), for_each<Subtract>},
};
#undef SMALT_LISTS
#undef SMALT_NUMBERS
#undef SMALT_FORMS

}  // namespace
}  // namespace smalt::shim
