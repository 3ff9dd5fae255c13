// Calls, their registration with PyTorch, and the fallback for operators that have none.
#include "call.hpp"

#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>

#include <chrono>
#include <set>

#include "complex.hpp"
#include "smalt/graph.hpp"
#include "smalt/settings.hpp"
#include "structured.hpp"

namespace smalt::shim {
namespace {

template <class Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> arguments, const Visit& visit) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined()) visit(argument.toTensor());
    if (argument.isTensorList()) for_each_tensor(argument.toListRef(), visit);
  }
}

// The first tensor's that is ours, or else the one named, or else the current one.
c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  c10::DeviceIndex index = -1;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (index < 0 && tensor.is_privateuseone()) index = tensor.device().index();
  });
  for (const c10::IValue& argument : arguments) {
    if (index < 0 && argument.isDevice()) index = argument.toDevice().index();
  }
  return index < 0 ? c10::impl::getDeviceGuardImpl(kDeviceType)->getDevice()
                   : c10::Device(kDeviceType, index);
}

void require_device(const at::Tensor& tensor, c10::Device device) {
  TORCH_CHECK(tensor.device() == device,
              "Expected all tensors to be on the same device, but found at least two devices, ",
              device, " and ", tensor.device(), "!");
}

Tensor described(const at::Tensor& tensor, ScalarType type) {
  const auto dtype = dtype_for(type);
  TORCH_CHECK_NOT_IMPLEMENTED(dtype, "the smalt device has no kernel for ", tensor.scalar_type());
  // A library's routine does not show the recorder its operands.
  if (Recorder* recorder = Recorder::current()) recorder->hold_buffer(tensor.const_data_ptr());
  return {const_cast<void*>(tensor.const_data_ptr()), *dtype, dims_of(tensor.sizes()),
          dims_of(tensor.strides())};
}

class Boxed final : public c10::OperatorKernel {
 public:
  explicit Boxed(const Operator& definition) : definition_(definition) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    run(op, stack, false);
  }

  void run(const c10::OperatorHandle& op, torch::jit::Stack* stack, bool was_laid_out) const {
    std::optional<ScalarType> foreign;
    for_each_tensor(torch::jit::last(*stack, op.schema().arguments().size()),
                    [&](const at::Tensor& tensor) {
                      if (!takes(tensor.scalar_type())) foreign = tensor.scalar_type();
                    });
    if (foreign) {
      TORCH_CHECK_NOT_IMPLEMENTED(op.schema().name().starts_with("aten::"),
                                  "this operator is not implemented for ", *foreign);
      return fall_back(op, stack);
    }
    try {
      Call call(op, *stack, was_laid_out);
      definition_.body(call);
      call.finish();
    } catch (const OutOfMemory& error) {
      TORCH_CHECK_WITH(OutOfMemoryError, false, error.what());
    } catch (const std::out_of_range& error) {
      TORCH_CHECK_INDEX(false, error.what());
    } catch (const std::invalid_argument& error) {
      TORCH_CHECK(false, op.schema().name(), ": ", error.what());
    }
  }

 private:
  bool takes(ScalarType type) const {
    return definition_.takes == Takes::anything ||
           (dtype_for(type) && (type != at::kUInt64 || definition_.takes == Takes::words));
  }

  Operator definition_;
};

std::vector<Operator>& definitions() {
  static std::vector<Operator> all;
  return all;
}

// A structured operator's other forms check their arguments and then call its out= form.
bool needs_kernel(const c10::OperatorName& name) {
  const auto op = c10::Dispatcher::singleton().findOp(name);
  return op && op->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
}

using Overloads = std::multimap<std::string, c10::OperatorName>;

// For the other forms of `name`, if that is a structured operator's out= form.
void add_short_cuts(torch::Library& aten, const Overloads& overloads, const std::string& name,
                    const Operator& definition) {
  const std::size_t dot = name.find('.');
  if (dot == std::string::npos) return;
  const std::string base = (name.starts_with("aten::") ? "" : "aten::") + name.substr(0, dot);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const auto out = dispatcher.findSchema({base, name.substr(dot + 1)});
  for (const std::string& family : {base, base + "_"}) {
    for (auto [at, end] = overloads.equal_range(family); out && at != end; ++at) {
      const auto form = dispatcher.findSchema(at->second);
      if (!form || !delegates_to(*form, *out)) continue;
      aten.impl(c10::toString(at->second).c_str(),
                short_cut_to(*out, [kernel = std::make_shared<Boxed>(definition)](
                                       const c10::OperatorHandle& op, torch::jit::Stack* stack) {
                  kernel->run(op, stack, true);
                }));
    }
  }
}

}  // namespace

std::optional<DType> dtype_for(ScalarType type) {
  switch (type) {
    case ScalarType::Half: return DType::float16;
    case ScalarType::BFloat16: return DType::bfloat16;
    case ScalarType::Float: return DType::float32;
    case ScalarType::Double: return DType::float64;
    case ScalarType::Char: return DType::int8;
    case ScalarType::Short: return DType::int16;
    case ScalarType::Int: return DType::int32;
    case ScalarType::Long: return DType::int64;
    case ScalarType::Byte: return DType::uint8;
    case ScalarType::UInt16: return DType::uint16;
    case ScalarType::UInt32: return DType::uint32;
    case ScalarType::UInt64: return DType::uint64;
    case ScalarType::Bool: return DType::boolean;
    default: return std::nullopt;
  }
}

Input constant(const at::Scalar& value) {
  if (value.type() == at::kUInt64) return value.toUInt64();
  return value.isIntegral(true) ? Input(value.toLong()) : Input(value.toDouble());
}

at::Scalar converted(const at::Scalar& value, ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Half: return value.toHalf();
    case ScalarType::BFloat16: return value.toBFloat16();
    case ScalarType::Float: return value.toFloat();
    case ScalarType::Double: return value.toDouble();
    case ScalarType::Char: return value.toChar();
    case ScalarType::Short: return value.toShort();
    case ScalarType::Int: return value.toInt();
    case ScalarType::Long: return value.toLong();
    case ScalarType::Byte: return value.toByte();
    case ScalarType::UInt16: return value.toUInt16();
    case ScalarType::UInt32: return value.toUInt32();
    case ScalarType::UInt64: return value.toUInt64();
    case ScalarType::Bool: return value.toBool();
    default: return value;
  }
}

std::pair<i64, i64> whole_numbers(DType dtype) {
  const int digits = dtype == DType::float16    ? 11
                     : dtype == DType::bfloat16 ? 8
                     : dtype == DType::float32  ? 24
                                                : 53;
  if (is_floating(dtype)) return {-(i64{1} << digits), i64{1} << digits};
  if (dtype == DType::boolean) return {0, 1};
  const bool is_signed = dtype < DType::uint8 || dtype == DType::uint64;
  const auto largest = static_cast<i64>(~u64{0} >> (64 - 8 * size_of(dtype) + int{is_signed}));
  return {dtype < DType::uint8 ? -largest - 1 : 0, largest};
}

bool widens(ScalarType from, ScalarType to) {
  if (from == to || from == at::kBool || to == at::kDouble) return true;
  if (to == at::kFloat) return from != at::kDouble;
  if (c10::isFloatingType(from)) return false;
  if (c10::isFloatingType(to)) return c10::elementSize(from) == 1;
  return c10::elementSize(to) == 8 ||
         (c10::elementSize(from) < c10::elementSize(to) && c10::isSignedType(to));
}

Tensor view_of(const at::Tensor& tensor) { return described(tensor, tensor.scalar_type()); }

Tensor parts_of(const at::Tensor& tensor) {
  Tensor parts = described(tensor, c10::toRealValueType(tensor.scalar_type()));
  if (!tensor.is_complex()) return parts;
  for (int d = 0; d < parts.rank(); ++d) parts.strides[d] *= 2;
  parts.sizes.push_back(2);
  parts.strides.push_back(1);
  return parts;
}

Call::Call(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool was_laid_out)
    : op_(op),
      stack_(stack),
      arguments_(torch::jit::last(stack, op.schema().arguments().size())),
      device_(device_of(arguments_)),
      was_laid_out_(was_laid_out) {}

const Queue& Call::queue() const {
  return queue_ ? *queue_ : queue_.emplace(current_queue(device_));
}

const c10::IValue& Call::operator[](std::string_view name) const {
  static const c10::IValue kNone;
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    if (schema().arguments()[i].name() == name) return arguments_[i];
  }
  return kNone;
}

bool Call::has(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return value.isTensor() ? value.toTensor().defined() : !value.isNone();
}

double Call::real(std::string_view name, double otherwise) const {
  if (!has(name)) return otherwise;
  return ((*this)[name].isTensor() ? tensor(name).item() : (*this)[name].toScalar()).toDouble();
}

int Call::dim(const at::Tensor& of) const {
  return static_cast<int>(c10::maybe_wrap_dim(integer("dim"), of.dim()));
}

Tensor Call::view(const at::Tensor& tensor) const {
  require_device(tensor, device_);
  return view_of(tensor);
}

Tensor Call::parts(const at::Tensor& tensor) const {
  require_device(tensor, device_);
  return parts_of(tensor);
}

Tensor Call::line(const at::Tensor& tensor) const {
  return tensor.dim() == 0 ? view(tensor).with_unit(0) : view(tensor);
}

const at::Tensor* Call::destination() const {
  const c10::AliasInfo* returned = schema().returns().at(results_.size()).alias_info();
  if (returned == nullptr) return nullptr;
  // The usual out= form ends in its destinations.
  const std::size_t first = arguments_.size() - schema().returns().size();
  if (first < arguments_.size() && schema().arguments()[first].is_out()) {
    return &arguments_[first + results_.size()].toTensor();
  }
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    const c10::AliasInfo* given = schema().arguments()[i].alias_info();
    if (given != nullptr && given->beforeSets() == returned->beforeSets()) {
      return &arguments_[i].toTensor();
    }
  }
  return nullptr;
}

at::Tensor Call::result(const Dims& sizes, ScalarType dtype, const at::Tensor* like) {
  const at::Tensor* given = destination();
  TORCH_CHECK(given == nullptr || given->scalar_type() == dtype,
              "Expected out tensor to have dtype ", dtype, ", but got ", given->scalar_type(),
              " instead");
  return castable_result(sizes, dtype, like);
}

at::Tensor Call::castable_result(const Dims& sizes, ScalarType dtype, const at::Tensor* like) {
  const at::Tensor* given = destination();
  if (given == nullptr) {
    const bool keeps_layout = like != nullptr && !like->is_contiguous() &&
                              like->sizes() == sizes_of(sizes) &&
                              like->is_non_overlapping_and_dense();
    give(keeps_layout ? empty_strided_on(device_, like->sizes(), like->strides(), dtype)
                      : empty_on(device_, sizes, dtype));
    return results_.back().toTensor();
  }
  TORCH_CHECK(c10::canCast(dtype, given->scalar_type()), "result type ", dtype,
              " can't be cast to the desired output type ", given->scalar_type());
  at::assert_no_internal_overlap(*given);
  if (given->sizes() != sizes_of(sizes)) {
    TORCH_CHECK(schema().arguments().back().is_out(), "output with shape ", given->sizes(),
                " doesn't match the broadcast shape ", sizes);
    at::native::resize_output(*given, sizes_of(sizes));
  }
  give(*given);
  if (given->scalar_type() == dtype) return *given;
  return stand_ins_.emplace_back(results_.size() - 1, empty_on(device_, sizes, dtype)).second;
}

void Call::run_cpu_kernel() {
  torch::jit::Stack stack = arguments_.vec();
  op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  for (c10::IValue& result : stack) give(std::move(result));
}

void Call::finish() {
  for (const auto& [number, values] : stand_ins_) {
    copy(queue(), view(results_[number].toTensor()), view(values));
  }
  torch::jit::drop(stack_, arguments_.size());
  for (c10::IValue& value : results_) stack_.push_back(std::move(value));
}

Operators::Operators(std::initializer_list<Operator> operators) {
  definitions().insert(definitions().end(), operators);
}

torch::Library& library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void announce_fallback(const std::string& name) {
  Recorder::refuse(name + " would run on the CPU; call it outside the step");
  TORCH_CHECK_NOT_IMPLEMENTED(
      !settings().strict.get(), name,
      " has no native kernel for these arguments on the smalt device, and "
      "SMALT_STRICT forbids running it on the CPU; call it on .cpu() tensors");
  static std::mutex mutex;
  static std::set<std::string> announced;
  std::unique_lock lock(mutex);
  if (!announced.insert(name).second) return;
  lock.unlock();
  TORCH_WARN(
      name, " has no native kernel for these arguments on the smalt device, so it runs on the CPU");
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (run_complex(op, stack)) return;
  const std::string name = c10::toString(op.operator_name());
  announce_fallback(name);
  const c10::Device device = device_of(torch::jit::last(*stack, op.schema().arguments().size()));
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  if (const auto at = op.schema().argumentIndexWithName("generator")) {
    arguments[*at] = host_generator(arguments[*at], device);
  }
  const auto start = std::chrono::steady_clock::now();
  at::native::cpu_fallback(op, stack);
  count_fallback(name, device_at(device.index()),
                 std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

void install_operators() {
  Overloads overloads;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    overloads.emplace(name.name, name);
  }
  torch::Library& aten = library("aten", c10::DispatchKey::PrivateUse1);
  torch::Library& own = library("smalt_device", c10::DispatchKey::CompositeExplicitAutograd);
  install_unboxed(aten);
  std::vector<std::pair<std::string, Operator>> added;
  for (const Operator& definition : definitions()) {
    const auto add = [&](torch::Library& to, const std::string& name) {
      if (&to == &aten) added.emplace_back(name, definition);
      to.impl(name.c_str(),
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Boxed>(definition)));
    };
    std::istringstream names(definition.names);
    for (std::string name; names >> name;) {
      if (name.starts_with("smalt_device::")) {
        add(own, name);
      } else if (name.find('.') != std::string::npos) {
        add(aten, name.ends_with('.') ? name.substr(0, name.size() - 1) : name);
      } else {
        for (const std::string& form : {"aten::" + name, "aten::" + name + "_"}) {
          for (auto [at, end] = overloads.equal_range(form); at != end; ++at) {
            if (needs_kernel(at->second)) add(aten, c10::toString(at->second));
          }
        }
      }
    }
  }
  for (const auto& [name, definition] : added) add_short_cuts(aten, overloads, name, definition);
  library("_", c10::DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<fall_back>());
  // The copy resolves these flags itself; PyTorch would resolve them by copying.
  for (const c10::DispatchKey key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
}

}  // namespace smalt::shim

// Returns null, or why the device could not be registered.
extern "C" SMALT_API const char* smalt_torch_install(const char* const* names, int count) noexcept {
  try {
    smalt::shim::install_device({names, names + count});
    smalt::shim::install_operators();
    smalt::shim::install_attention();
    smalt::shim::install_autocast();
    return nullptr;
  } catch (const std::exception& error) {
    return strdup(error.what());
  }
}
