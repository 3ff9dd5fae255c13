// What an operator's body sees of a call. Bodies are boxed and find their arguments by name, so one
// serves an operator's functional, in-place and out= forms, and compiles quickly.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "tensor/operators.hpp"
#include "tensor/runtime.hpp"

namespace smalt::shim {

using namespace tensor;  // NOLINT(google-build-using-namespace): the shim does little but call it.
using at::ScalarType;

inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

Device device_at(c10::DeviceIndex index);
Queue current_queue(c10::Device device);
// Calls `body` with the stream of the generator, or of the device's default one, under its lock.
void with_random_stream(const c10::IValue& generator, c10::Device device,
                        const std::function<void(RandomStream&)>& body);
// A generator for PyTorch's CPU kernels, whose whole state is drawn from that stream.
at::Generator host_generator(const c10::IValue& generator, c10::Device device);
at::Tensor empty_on(c10::Device device, const Dims& sizes, ScalarType dtype);
at::Tensor empty_in(c10::Device device, at::IntArrayRef sizes, ScalarType dtype,
                    std::optional<at::MemoryFormat> format);
at::Tensor empty_strided_on(c10::Device device, at::IntArrayRef sizes, at::IntArrayRef strides,
                            ScalarType dtype);

c10::Allocator* pinned_allocator();
void empty_pinned_cache();
bool is_pinned(const void* address);
// Whether Queue::copy takes this host address on the device.
bool is_locked_for(Device device, const void* address);

std::optional<DType> dtype_for(ScalarType type);
inline Dims dims_of(at::IntArrayRef values) {
  return Dims(std::span(values.data(), values.size()));
}
inline at::IntArrayRef sizes_of(const Dims& dims) { return {dims.begin(), dims.end()}; }
Input constant(const at::Scalar& value);
// The value as an element of this dtype. Throws, as PyTorch does, if it would overflow.
at::Scalar converted(const at::Scalar& value, ScalarType dtype);
// The range of whole numbers that a dtype holds without a gap, as far as int64 goes.
std::pair<i64, i64> whole_numbers(DType dtype);
// Whether kernels, which widen as they load, see what a conversion to `to` would give.
bool widens(ScalarType from, ScalarType to);
// Throws if dtype_for() has none for it.
Tensor view_of(const at::Tensor& tensor);
// The same, but a complex tensor has a last dimension of its parts, as they are stored.
Tensor parts_of(const at::Tensor& tensor);

class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool was_laid_out = false);

  const c10::OperatorHandle& handle() const { return op_; }
  const c10::FunctionSchema& schema() const { return op_.schema(); }
  c10::ArrayRef<c10::IValue> arguments() const { return arguments_; }
  c10::Device device() const { return device_; }
  const Queue& queue() const;
  // Whether the out= tensors are new, and as the operator's meta function wants them.
  bool was_laid_out() const { return was_laid_out_; }

  // None if this overload has no such argument.
  const c10::IValue& operator[](std::string_view name) const;
  const at::Tensor& tensor(std::string_view name = "self") const {
    return (*this)[name].toTensor();
  }
  bool has(std::string_view name) const;
  bool flag(std::string_view name) const { return has(name) && (*this)[name].toBool(); }
  i64 integer(std::string_view name) const { return (*this)[name].toInt(); }
  double real(std::string_view name, double otherwise = 0) const;
  // "dim", as a dimension of `of` from 0.
  int dim(const at::Tensor& of) const;

  // Throws if the tensor is on another device.
  Tensor view(const at::Tensor& tensor) const;
  Tensor parts(const at::Tensor& tensor) const;
  Tensor input(std::string_view name = "self") const { return view(tensor(name)); }
  // The same, with a dimension if it had none.
  Tensor line(const at::Tensor& tensor) const;

  // The argument that the next result goes to, if the caller gave one.
  const at::Tensor* destination() const;
  // The next result: the destination, resized, or else a new tensor, laid out as `like` is.
  at::Tensor result(const Dims& sizes, ScalarType dtype, const at::Tensor* like = nullptr);
  at::Tensor result(const Dims& sizes, ScalarType dtype, at::MemoryFormat format) {
    if (destination() != nullptr) return result(sizes, dtype);
    give(empty_in(device_, sizes_of(sizes), dtype, format));
    return results_.back().toTensor();
  }
  // The same, but the destination may have any dtype that this one can be cast to.
  at::Tensor castable_result(const Dims& sizes, ScalarType dtype, const at::Tensor* like = nullptr);
  at::Tensor result_like(const at::Tensor& like) {
    return result(dims_of(like.sizes()), like.scalar_type(), &like);
  }
  void give(c10::IValue value) { results_.push_back(std::move(value)); }
  // Gives the results of PyTorch's own kernel, which must not touch the tensors' memory itself.
  void run_cpu_kernel();

  void finish();

 private:
  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  c10::ArrayRef<c10::IValue> arguments_;
  c10::Device device_;
  bool was_laid_out_;
  mutable std::optional<Queue> queue_;  // Asking for one starts the device, which a view need not.
  c10::SmallVector<c10::IValue, 3> results_;
  // Destinations of another dtype than their results: the result's number, and its stand-in.
  std::vector<std::pair<std::size_t, at::Tensor>> stand_ins_;
};

// The tensors that a body takes. Calls with others go to the fallback.
enum class Takes : u8 {
  numbers,  // Those of dtype_for(), except uint64: kernels compute in int64.
  words,    // uint64 too, since the body never minds the top bit's meaning.
  anything,
};

// "add" means each overload of add and add_ for which PyTorch needs a kernel from a device.
// "add.out" means that overload, and "add." the unnamed one.
struct Operator {
  const char* names;  // Between spaces.
  void (*body)(Call& call);
  Takes takes = Takes::numbers;
};

// A static object of this type lists a file's operators.
struct Operators {
  Operators(std::initializer_list<Operator> operators);
};

// These register with PyTorch, and throw if they cannot.
void install_device(const std::vector<std::string>& names);
void install_operators();
void install_unboxed(torch::Library& aten);
void install_attention();
void install_autocast();

// Warns once for each operator, or throws under SMALT_STRICT.
void announce_fallback(const std::string& name);
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// A library that stays registered until the process ends.
torch::Library& library(const char* space, c10::DispatchKey key);

}  // namespace smalt::shim
