// Autocast, with PyTorch's own lists of what runs in which precision on CUDA.
#include <ATen/autocast_mode.h>

#include "call.hpp"

namespace smalt::shim {
namespace {

enum class Policy : u8 { lower, float32, float32_result, widest };

// `change` takes and returns each tensor, alone or in a list.
template <class Change>
void change_tensors(std::span<c10::IValue> arguments, const Change& change) {
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) argument = change(argument.toTensor());
    if (!argument.isTensorList()) continue;
    std::vector<at::Tensor> tensors = argument.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = change(tensor);
    argument = tensors;
  }
}

template <Policy How>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  if constexpr (How == Policy::float32_result) {
    c10::IValue& dtype =
        arguments[op.schema().argumentIndexWithName("dtype").value_or(arguments.size() - 1)];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kDeviceType))
      dtype = at::kFloat;
  } else {
    ScalarType type =
        How == Policy::float32 ? at::kFloat : at::autocast::get_autocast_dtype(kDeviceType);
    if constexpr (How == Policy::widest) {
      change_tensors(arguments, [&](const at::Tensor& tensor) {
        if (tensor.defined()) type = at::autocast::prioritize(type, tensor, kDeviceType);
        return tensor;
      });
    }
    change_tensors(arguments, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(type, tensor, kDeviceType);
    });
  }
  op.callBoxed(stack);
}

}  // namespace

void install_autocast() {
  library("_", c10::DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = library("aten", c10::DispatchKey::AutocastPrivateUse1);
  const auto add = [&]<Policy How>(std::initializer_list<const char*> names) {
    for (const char* name : names)
      aten.impl(name, torch::CppFunction::makeFromBoxedFunction<cast_and_call<How>>());
  };
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): a name and its overload are joined.
#define SMALT_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
  add.operator()<Policy::lower>({AT_FORALL_LOWER_PRECISION_FP(SMALT_NAME)});
  add.operator()<Policy::float32>({AT_FORALL_FP32(SMALT_NAME) "norm.Scalar", "norm.ScalarOpt_dim"});
  add.operator()<Policy::float32_result>({AT_FORALL_FP32_SET_OPT_DTYPE(SMALT_NAME)});
  add.operator()<Policy::widest>({AT_FORALL_PROMOTE(SMALT_NAME)});
#undef SMALT_NAME
  // NOLINTEND(bugprone-suspicious-missing-comma)
}

}  // namespace smalt::shim
