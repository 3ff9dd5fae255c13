// The _foreach_ operators that optimizers call, with one launch for many tensors.
#include "vectors.hpp"

namespace smalt::shim {
namespace {

// Each tensor's inputs. Empty if a call needs promotion, broadcasting or an error message.
std::vector<Vectors> inputs_for_each(const Call& call) {
  const c10::ArrayRef<c10::IValue> firsts = call.arguments()[0].toListRef();
  const auto first = [&](std::size_t i) -> const at::Tensor& { return firsts[i].toTensor(); };
  std::vector<Vectors> all(firsts.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!is_vector_on(call.device(), first(i))) return {};
    all[i] = vectors_like(first(i), 1);  // The number is for an absent alpha.
  }
  for (std::size_t k = 1; k <= call.arguments().size(); ++k) {
    const c10::IValue& argument = call.arguments()[k - 1];
    const auto list = argument.isList() ? argument.toListRef() : c10::ArrayRef<c10::IValue>();
    if (argument.isList() && list.size() != all.size()) return {};
    for (std::size_t i = 0; i < all.size(); ++i) {
      const c10::IValue& value = list.empty() ? argument : list[i];
      Vectors::Operand& operand = all[i].operands.at(k);
      if (value.isDouble() || value.isInt()) {
        operand.number = value.isInt() ? static_cast<double>(value.toInt()) : value.toDouble();
      } else if (value.isTensor() &&
                 (list.empty() ? is_number_for(value.toTensor(), first(i))
                               : k == 1 || lies_like(value.toTensor(), first(i)))) {
        operand = {.data = address_of(value.toTensor()), .single = list.empty()};
      } else {
        return {};
      }
    }
  }
  return all;
}

void apply_to_each(Call& call, const Function& function) {
  std::vector<Vectors> all = inputs_for_each(call);
  if (all.empty()) return call.run_cpu_kernel();  // Which calls our operator for each tensor.
  const bool in_place = call.schema().returns().empty();
  const c10::ArrayRef<c10::IValue> firsts = call.arguments()[0].toListRef();
  c10::List<at::Tensor> made;
  made.reserve(in_place ? 0 : all.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    const at::Tensor& first = firsts[i].toTensor();
    if (in_place) {
      first.unsafeGetTensorImpl()->bump_version();
      all[i].operands[0] = all[i].operands[1];
    } else {
      at::Tensor result =
          empty_strided_on(call.device(), first.sizes(), first.strides(), first.scalar_type());
      all[i].operands[0].data = address_of(result);
      made.push_back(std::move(result));
    }
  }
  map_each(call.queue(), function, all);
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
    {SMALT_LISTS("div") SMALT_FORMS("div", "Tensor"), for_each<Divide>},
    {SMALT_LISTS("lerp"), for_each<Lerp>},
    {SMALT_LISTS("maximum"), for_each<Maximum>},
    {SMALT_LISTS("mul") SMALT_FORMS("mul", "Tensor"), for_each<Multiply>},
    {SMALT_FORMS("neg", ""), for_each<Negate>},
    {SMALT_FORMS("reciprocal", ""), for_each<Reciprocal>},
    {SMALT_FORMS("sqrt", ""), for_each<Sqrt>},
    {SMALT_LISTS("sub"), for_each<Subtract>},
};
#undef SMALT_LISTS
#undef SMALT_NUMBERS
#undef SMALT_FORMS

}  // namespace
}  // namespace smalt::shim
