// The `verify` setting: each operator is repeated on PyTorch's CPU, and the first to differ throws.
//
// The device's kernels are wrapped only when the setting is first turned on, so that it costs other
// programs nothing.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <regex>

#include "call.hpp"
#include "smalt/graph.hpp"
#include "smalt/settings.hpp"

namespace smalt::shim {
namespace {

using torch::jit::Stack;

// These move no values, or may rightly give other ones than the CPU's: a factor has a free sign,
// and some backward operators read what their forward one saved in a form of its own.
constexpr const char* kUnverifiable =
    "empty.*|new_empty.*|resize.*|set_|is_set_to|record_stream|_has_compatible.*|_copy_from_and.*|"
    "as_strided.*|_?linalg_(svd|eigh?|qr|lu.*|ldl.*)|geqrf|_embedding_bag.*backward|"
    "log_sigmoid_backward|_ctc_loss_backward";
// The other results of these are places among ties, or are saved for the backward operator.
constexpr const char* kFirstResultOnly =
    "topk|sort|kthvalue|mode|(nan)?median|_embedding_bag.*|log_sigmoid_forward|_ctc_loss|"
    "_?native_batch_norm(_legit.*)?|_batch_norm_(with|no)_update|_linalg_(det|solve_ex)";

bool is_named(const c10::OperatorHandle& op, const std::regex& names) {
  return std::regex_match(op.schema().name().substr(std::strlen("aten::")), names);
}

// `change` takes and returns each defined tensor, alone or in a list.
c10::IValue with_each_tensor(const c10::IValue& value,
                             c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, with_each_tensor(list.get(i), change));
  return list;
}

std::string describe_value(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    return c10::str(tensor.scalar_type(), tensor.sizes(),
                    tensor.is_contiguous() ? "" : c10::str(" with strides ", tensor.strides()));
  }
  if (!value.isList()) return value.isTensor() ? "None" : c10::str(value);
  return "[" + c10::Join(", ", c10::fmap(value.toListRef(), describe_value)) + "]";
}

// On the host. The bytes come as they lie, since the kernel that would gather them is on trial too.
at::Tensor fetched(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const at::Tensor host =
      tensor.new_empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
  current_queue(tensor.device())
      .download(host.mutable_data_ptr(), tensor.const_data_ptr(),
                static_cast<i64>(host.storage().nbytes()));
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

at::Tensor as_doubles(const at::Tensor& tensor) {
  const at::Tensor host = tensor.reshape(-1);
  if (!host.is_complex()) return host.to(at::kDouble);
  return host.to(at::kComplexDouble, false, true).resolve_conj().unsqueeze(-1).view(at::kDouble);
}

// Leaves out infinities, and the huge numbers that stand for them in masks.
double largest_ordinary(const at::Tensor& values, const at::Tensor& judged_by) {
  return values.abs().nan_to_num(0, 0).mul(judged_by.abs().lt(1e30)).max().item<double>();
}

// One call, repeated on copies of its arguments.
class Trial {
 public:
  Trial(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, bool first_only)
      : op_(op), arguments_(arguments.vec()), first_only_(first_only) {
    for (const c10::IValue& argument : arguments_) {
      with_each_tensor(argument, [&](const at::Tensor& tensor) {
        if (tensor.is_privateuseone()) before_[tensor.unsafeGetTensorImpl()] = fetched(tensor);
        return tensor;
      });
    }
  }

  // Throws if the device's results, or its arguments as they are now, are not the CPU's.
  void judge(c10::ArrayRef<c10::IValue> results) const {
    const std::vector<Outcome> ours = outcomes(arguments_, results);
    const std::vector<Outcome> theirs = run_on_cpu(0);
    if (ours.size() != theirs.size()) return;
    for (std::size_t i = 0; i < ours.size(); ++i) {
      const std::string difference = compare(fetched(ours[i].values), theirs[i].values, i);
      TORCH_CHECK(difference.empty(), op_.operator_name(),
                  " differs from PyTorch's CPU: ", ours[i].name, " ", difference,
                  ". Its arguments were ", describe_arguments());
    }
  }

 private:
  struct Outcome {
    std::string name;
    at::Tensor values;
  };

  // Arguments count too: some operators update them, and the rest must leave them alone.
  std::vector<Outcome> outcomes(const Stack& arguments, c10::ArrayRef<c10::IValue> results) const {
    std::vector<Outcome> all;
    const auto add = [&](const std::string& name, const c10::IValue& value) {
      with_each_tensor(value, [&](const at::Tensor& tensor) {
        return all.emplace_back(Outcome{name, tensor}).values;
      });
    };
    for (std::size_t i = 0; i < (first_only_ ? 1 : results.size()); ++i) {
      add(c10::str("result ", i), results[i]);
    }
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& declared = op_.schema().arguments()[i];
      if (!declared.is_out() || results.empty()) add("argument " + declared.name(), arguments[i]);
    }
    return all;
  }

  // With each real input moved at random by up to that fraction of itself. Gives nothing if the
  // CPU has no kernel for these arguments.
  std::vector<Outcome> run_on_cpu(double disturbance, u64 seed = 0) const {
    const at::Generator generator = at::detail::createCPUGenerator(seed);
    std::map<const c10::TensorImpl*, at::Tensor> copies;
    for (const auto& [original, values] : before_) {
      const at::Tensor& copy = copies[original] = values.clone();
      if (disturbance == 0 || !(copy.is_floating_point() || copy.is_complex())) continue;
      copy.copy_(copy.new_empty(copy.sizes(), at::kDouble)
                     .uniform_(1 - disturbance, 1 + disturbance, generator)
                     .mul(copy));
    }
    const Stack arguments = c10::fmap(arguments_, [&](const c10::IValue& argument) -> c10::IValue {
      if (argument.isDevice()) return c10::Device(at::kCPU);
      return with_each_tensor(argument, [&](const at::Tensor& tensor) {
        return tensor.is_privateuseone() ? copies.at(tensor.unsafeGetTensorImpl()) : tensor;
      });
    });
    Stack stack = arguments;
    try {
      if (op_.schema().name() == "aten::_copy_from") {
        stack = {arguments[1].toTensor().copy_(arguments[0].toTensor())};
      } else {
        op_.callBoxed(stack);
      }
    } catch (const c10::Error&) {
      return {};
    }
    return outcomes(arguments, stack);
  }

  // Empty if they agree.
  std::string compare(const at::Tensor& ours, const at::Tensor& theirs, std::size_t which) const {
    if (ours.sizes() != theirs.sizes()) {
      return c10::str("has the shape ", ours.sizes(), " instead of ", theirs.sizes());
    }
    if (ours.numel() == 0) return {};
    const at::Tensor found = as_doubles(ours);
    const at::Tensor expected = as_doubles(theirs);
    const double tolerance = tolerance_for(ours.scalar_type());
    const at::Tensor error = (found - expected).abs().nan_to_num(INFINITY, INFINITY);
    at::Tensor wrong = found.ne(expected) & ~(found.isnan() & expected.isnan());
    if (tolerance == 0) wrong = ours.ne(theirs).reshape(-1);
    const auto forgive = [&](const auto& allowance) {
      if (tolerance > 0) wrong &= error.gt(allowance);
      return !wrong.any().item<bool>();
    };
    const double scale = largest_ordinary(expected, expected);
    if (forgive(expected.abs().nan_to_num(0, 0).clamp_min(scale) * tolerance)) return {};
    // Where terms cancel, rounding is large beside the result. So is then the effect of a small
    // change in the inputs.
    for (u64 seed = 0; seed < 3 && tolerance > 0; ++seed) {
      const std::vector<Outcome> disturbed = run_on_cpu(tolerance, seed);
      if (which >= disturbed.size() || disturbed[which].values.sizes() != ours.sizes()) break;
      const at::Tensor change = as_doubles(disturbed[which].values) - expected;
      if (forgive(2 * largest_ordinary(change, expected))) return {};
    }
    const auto worst = error.add(1).masked_fill(~wrong, 0).argmax().item<i64>();
    return c10::str("is wrong in ", wrong.sum().item<i64>(), " of ", wrong.numel(),
                    " places; element ", worst, " is ", found[worst].item<double>(), " instead of ",
                    expected[worst].item<double>());
  }

  // That of the coarsest type in the call.
  double tolerance_for(ScalarType result) const {
    const auto of = [](ScalarType type) {
      switch (c10::toRealValueType(type)) {
        case ScalarType::Double: return 1e-9;
        case ScalarType::Float: return 1e-4;
        case ScalarType::Half: return 4e-3;
        case ScalarType::BFloat16: return 3e-2;
        default: return 0.0;
      }
    };
    double tolerance = of(result);
    if (tolerance == 0) return 0;
    for (const auto& [original, values] : before_) {
      tolerance = std::max(tolerance, of(values.scalar_type()));
    }
    return result == at::kFloat && may_use_tf32() ? std::max(tolerance, of(at::kHalf)) : tolerance;
  }

  bool may_use_tf32() const {
    static const std::regex kOfCudnn("convolution.*|lstm|gru|rnn_.*");
    static const std::regex kProducts(".*mm|linear.*|scaled_dot_product_attention");
    const bool is_cudnn = is_named(op_, kOfCudnn);
    return (is_cudnn || is_named(op_, kProducts)) &&
           at::globalContext().float32Precision(
               at::Float32Backend::CUDA, is_cudnn ? at::Float32Op::CONV : at::Float32Op::MATMUL) ==
               at::Float32Precision::TF32;
  }

  std::string describe_arguments() const {
    std::vector<std::string> parts;
    for (const c10::Argument& declared : op_.schema().arguments()) {
      parts.push_back(declared.name() + "=" + describe_value(arguments_[parts.size()]));
    }
    return c10::Join(", ", parts);
  }

  const c10::OperatorHandle& op_;
  Stack arguments_;
  bool first_only_;
  std::map<const c10::TensorImpl*, at::Tensor> before_;
};

class Verified final : public c10::OperatorKernel {
 public:
  Verified(c10::SafeKernelFunction kernel, bool first_only)
      : kernel_(std::move(kernel)), first_only_(first_only) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    thread_local bool is_within = false;  // Only the outermost call is tried.
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (is_within || !settings().verify.get() || !is_repeatable(op, arguments)) {
      return kernel_.callBoxed(op, keys, stack);
    }
    is_within = true;
    const auto leave = c10::make_scope_exit([] { is_within = false; });
    const Trial trial = aside([&] { return Trial(op, arguments, first_only_); });
    kernel_.callBoxed(op, keys, stack);
    aside([&] { trial.judge(torch::jit::last(*stack, op.schema().returns().size())); });
  }

 private:
  // Out of the sight of autograd and autocast.
  template <class Work>
  static auto aside(const Work& work) -> decltype(work()) {
    const c10::NoGradGuard no_gradients;
    const c10::impl::ExcludeDispatchKeyGuard no_casts(c10::autocast_dispatch_keyset);
    return work();
  }

  static bool is_repeatable(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    if (Recorder::current() != nullptr) return false;
    // The CPU's turn would write to the program's own tensor.
    if (op.schema().name() == "aten::_copy_from") return !arguments[1].toTensor().is_cpu();
    if (!op.hasTag(at::Tag::nondeterministic_seeded)) return true;
    return std::ranges::any_of(std::array{"dropout", "dropout_p"}, [&](const char* name) {
      const std::optional<int> place = op.schema().argumentIndexWithName(name);
      return place && arguments[*place].toDouble() == 0;
    });
  }

  c10::SafeKernelFunction kernel_;
  bool first_only_;
};

void wrap_kernels() {
  // PyTorch would warn that each kernel is being replaced.
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  const std::regex unverifiable(kUnverifiable);
  const std::regex first_result_only(kFirstResultOnly);
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    torch::Library& aten = library("aten", key);
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
      if (!op || !name.name.starts_with("aten::") || !op->hasKernelForDispatchKey(key)) continue;
      const bool is_view = op->schema().hasAnyAliasInfo() && !op->schema().is_mutable();
      if (is_view || is_named(*op, unverifiable)) continue;
      aten.impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Verified>(
                    op->getComputedKernelForDispatchKey(key), is_named(*op, first_result_only))));
    }
  }
}

const Operators kVerifyOperators{{"smalt_device::prepare_to_verify", [](Call& /*call*/) {
                                    static std::once_flag once;
                                    std::call_once(once, wrap_kernels);
                                  }}};

}  // namespace
}  // namespace smalt::shim
