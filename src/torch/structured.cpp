#include "structured.hpp"

#include <ATen/EmptyTensor.h>

namespace smalt::shim {
namespace {

constexpr auto kDelegating = c10::DispatchKey::CompositeExplicitAutogradNonFunctional;

// All that a meta function may look at in a call.
class Signature {
 public:
  static constexpr std::size_t kCapacity = 96;

  Signature(const void* kernel, c10::ArrayRef<c10::IValue> arguments) {
    add(bit_cast<i64>(kernel));
    add(static_cast<i64>(c10::get_default_dtype_as_scalartype()));
    for (const c10::IValue& argument : arguments) add(argument);
  }

  // Not if there was too much, or something of another kind.
  bool is_whole() const { return size_ <= kCapacity; }
  std::span<const i64> words() const { return std::span(words_).first(size_); }
  u64 hash() const { return hash_ >> 32; }

 private:
  void add(i64 word) {
    if (size_ < kCapacity) words_[size_] = word;
    ++size_;
    hash_ = (hash_ + word) * 0x9e3779b97f4a7c15U;
  }

  void add(const c10::IValue& value) {
    if (value.isTensor()) return add(*value.toTensor().unsafeGetTensorImpl());
    if (value.isNone()) return add(-1, 0);
    if (value.isInt()) return add(-2, value.toInt());
    if (value.isDouble()) return add(-3, bit_cast<i64>(value.toDouble()));
    if (value.isBool()) return add(-4, i64{value.toBool()});
    if (value.isString()) {
      add(-5, std::ssize(value.toStringRef()));
      for (const char letter : value.toStringRef()) add(i64{letter});
    } else if (value.isIntList() || value.isTensorList()) {  // Not indices, whose masks are read.
      add(-6, std::ssize(value.toListRef()));
      for (const c10::IValue& element : value.toListRef()) add(element);
    } else {
      size_ += kCapacity + 1;
    }
  }

  void add(i64 kind, i64 word) {
    add(kind);
    add(word);
  }

  void add(const c10::TensorImpl& tensor) {
    if (!tensor.has_storage() || tensor.has_symbolic_sizes_strides() || is_named(tensor)) {
      size_ += kCapacity + 1;
      return;
    }
    const c10::Device device = tensor.device();
    add(tensor.dim() << 32 | static_cast<i64>(tensor.dtype().toScalarType()) << 24 |
        static_cast<i64>(device.type()) << 16 | static_cast<u8>(device.index()) << 8 |
        i64{tensor.is_wrapped_number()});
    for (const i64 size : tensor.sizes()) add(size);
    for (const i64 stride : tensor.strides()) add(stride);
  }

  // Later versions of PyTorch have no names.
  static bool is_named(const auto& tensor) {
    if constexpr (requires { tensor.has_named_tensor_meta(); })
      return tensor.has_named_tensor_meta();
    return false;
  }

  std::array<i64, kCapacity> words_;
  std::size_t size_ = 0;
  u64 hash_ = 0;
};

struct ResultLayout {
  at::DimVector sizes;
  at::DimVector strides;
  ScalarType dtype;
  c10::Device device;
};

struct KnownCall {
  std::vector<i64> signature;
  std::vector<ResultLayout> results;
};

// Each thread has its own table, and so takes no lock. A call replaces the one in its place.
KnownCall& place_for(const Signature& signature) {
  constexpr std::size_t kPlaces = 8192;
  thread_local std::vector<KnownCall> table(kPlaces);
  return table[signature.hash() % kPlaces];
}

class ShortCut final : public c10::OperatorKernel {
 public:
  ShortCut(c10::OperatorHandle out, OutKernel kernel)
      : out_(std::move(out)), kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const std::size_t count = op.schema().arguments().size();
    const bool in_place = op.schema().arguments()[0].alias_info() != nullptr;
    const Signature signature(this, torch::jit::last(*stack, count));
    if (!signature.is_whole()) return op.callBoxedForDispatchKey(kDelegating, *stack);
    KnownCall& known = place_for(signature);
    if (std::ranges::equal(known.signature, signature.words())) {
      if (in_place) stack->push_back(c10::IValue(*(stack->end() - static_cast<i64>(count))));
      for (const ResultLayout& layout : known.results) stack->emplace_back(allocate(layout));
      return kernel_(out_, stack);
    }
    op.callBoxedForDispatchKey(kDelegating, *stack);
    known.signature.clear();
    known.results.clear();
    for (const c10::IValue& result :
         torch::jit::last(*stack, in_place ? 0 : op.schema().returns().size())) {
      const at::Tensor& tensor = result.toTensor();
      if (!tensor.is_privateuseone()) return;
      known.results.push_back({at::DimVector(tensor.sizes()), at::DimVector(tensor.strides()),
                               tensor.scalar_type(), tensor.device()});
    }
    known.signature.assign(signature.words().begin(), signature.words().end());
  }

 private:
  static at::Tensor allocate(const ResultLayout& layout) {
    return empty_strided_on(layout.device, layout.sizes, layout.strides, layout.dtype);
  }

  c10::OperatorHandle out_;
  OutKernel kernel_;
};

}  // namespace

// Only an elementwise operator's body checks overlaps itself, as an in-place form must each time.
bool delegates_to(const c10::OperatorHandle& form, const c10::OperatorHandle& out) {
  if (!form.hasKernelForDispatchKey(kDelegating) ||
      !form.hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
      form.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) ||
      (form.schema().is_mutable() && !form.hasTag(at::Tag::pointwise))) {
    return false;
  }
  const std::span given(form.schema().arguments());
  const std::span wanted(out.schema().arguments());
  const auto are_alike = [](const c10::Argument& one, const c10::Argument& other) {
    return one.name() == other.name() && *one.type() == *other.type() && !other.is_out();
  };
  return wanted.size() == given.size() + form.schema().returns().size() &&
         wanted[given.size()].is_out() &&
         std::ranges::equal(given, wanted.first(given.size()), are_alike);
}

torch::CppFunction short_cut_to(const c10::OperatorHandle& out, OutKernel kernel) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<ShortCut>(out, std::move(kernel)));
}

}  // namespace smalt::shim
