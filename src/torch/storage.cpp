// Making, viewing, resizing, filling and copying tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "device.hpp"
#include "smalt/graph.hpp"
#include "tensor/fault.hpp"

namespace smalt::shim {
namespace {

// For operators that only describe memory, whose CPU kernels never touch it.
void describe_as_on_cpu(Call& call) { call.run_cpu_kernel(); }

// The storage grows first, so that a failure leaves the tensor whole.
void reshape_in(const at::Tensor& tensor, const c10::Storage& storage, i64 offset,
                at::IntArrayRef sizes, at::IntArrayRef strides) {
  TORCH_CHECK(offset >= 0 && std::ranges::all_of(sizes, [](i64 size) { return size >= 0; }) &&
                  std::ranges::all_of(strides, [](i64 stride) { return stride >= 0; }),
              "a tensor's offset, sizes and strides cannot be negative, but are ", offset, ", ",
              sizes, " and ", strides);
  const std::size_t bytes =
      strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize(), offset)
                      : at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset);
  if (bytes > storage.nbytes() && c10::multiply_integers(sizes) > 0) {
    at::detail::getPrivateUse1Hooks().resizePrivateUse1Bytes(storage, bytes);
  }
  c10::TensorImpl* described = tensor.unsafeGetTensorImpl();
  if (!tensor.storage().is_alias_of(storage)) described->set_storage_keep_dtype(storage);
  described->set_storage_offset(offset);
  strides.empty() ? described->set_sizes_contiguous(sizes)
                  : described->set_sizes_and_strides(sizes, strides);
}

void resize(Call& call) {
  const at::Tensor& self = call.tensor();
  const at::DimVector sizes = call["size"].toDimVector();
  if (self.sizes() != sizes) reshape_in(self, self.storage(), self.storage_offset(), sizes, {});
  if (call.has("memory_format")) {
    self.unsafeGetTensorImpl()->empty_tensor_restride(call["memory_format"].toMemoryFormat());
  }
  call.give(self);
}

void set_storage(Call& call) {
  const at::Tensor& self = call.tensor();
  if (call.has("source")) {
    const c10::Storage source = call["source"].toStorage();
    TORCH_CHECK(source.device() == self.device(), "a tensor on ", self.device(),
                " cannot take a storage on ", source.device());
    reshape_in(self, source, call.integer("storage_offset"), call["size"].toDimVector(),
               call["stride"].toDimVector());
  } else {
    reshape_in(self, empty_on(call.device(), {0}, self.scalar_type()).storage(), 0, {0}, {});
  }
  call.give(self);
}

// Elements of any dtype, as words.
Tensor words_of(const at::Tensor& tensor) {
  const std::size_t bytes = tensor.itemsize();
  Tensor words{const_cast<void*>(tensor.const_data_ptr()),
               bytes == 1   ? DType::uint8
               : bytes == 2 ? DType::uint16
               : bytes == 4 ? DType::uint32
                            : DType::uint64,
               dims_of(tensor.sizes()), dims_of(tensor.strides())};
  if (bytes == 16) {
    for (int d = 0; d < words.rank(); ++d) words.strides[d] *= 2;
    words.sizes.push_back(2);
    words.strides.push_back(1);
  }
  return words;
}

// The real or imaginary parts of a complex tensor, as they are stored; or any other tensor.
Tensor part_of(const at::Tensor& tensor, int part) {
  const auto dtype = dtype_for(c10::toRealValueType(tensor.scalar_type()));
  TORCH_CHECK_NOT_IMPLEMENTED(dtype, "the smalt device cannot convert ", tensor.scalar_type(),
                              "; convert it on the CPU");
  Tensor parts{
      static_cast<u8*>(const_cast<void*>(tensor.const_data_ptr())) + part * size_of(*dtype), *dtype,
      dims_of(tensor.sizes()), dims_of(tensor.strides())};
  for (int d = 0; tensor.is_complex() && d < parts.rank(); ++d) parts.strides[d] *= 2;
  return parts;
}

// Between tensors that the queue's kernels can reach.
void convert(const Queue& queue, const at::Tensor& to, const at::Tensor& from) {
  const bool negates = to.is_neg() != from.is_neg();
  const bool conjugates = to.is_conj() != from.is_conj();
  if (to.dtype() == from.dtype() && !negates && !conjugates) {
    return copy(queue, words_of(to), words_of(from));
  }
  if (c10::isFloat8Type(to.scalar_type()) || c10::isFloat8Type(from.scalar_type())) {
    if (to.device() == from.device()) return convert_float8(to, from);
    // One of the two is the CPU's, which then converts.
    return static_cast<void>(to.copy_(to.is_cpu() ? from.cpu() : from.to(to.scalar_type())));
  }
  if (from.is_complex() && to.dtype() == at::kBool) {
    return map<LogicalOr>(queue, part_of(to, 0), part_of(from, 0), part_of(from, 1));
  }
  if (to.dtype() == at::kUInt64 && from.is_floating_point() && !negates) {
    // Kernels round by way of int64, so the top bit goes separately.
    const Tensor top = Tensor::empty(queue, DType::boolean, dims_of(from.sizes()));
    map<GreaterEqual>(queue, top, view_of(from), 0x1p63);
    map<Add>(queue, view_of(to), view_of(from), top, -0x1p63);
    return map<Add>(queue, view_of(to), view_of(to), top, std::numeric_limits<i64>::min());
  }
  for (int part = 0; part <= int{to.is_complex()}; ++part) {
    if (part == 1 && !from.is_complex()) return copy(queue, part_of(to, 1), 0);
    negates != (part == 1 && conjugates)
        ? map<Negate>(queue, part_of(to, part), part_of(from, part))
        : copy(queue, part_of(to, part), part_of(from, part));
  }
}

bool is_same_block(const at::Tensor& one, const at::Tensor& other) {
  return one.dtype() == other.dtype() && one.sizes() == other.sizes() &&
         one.is_neg() == other.is_neg() && one.is_conj() == other.is_conj() &&
         (one.is_contiguous()
              ? other.is_contiguous()
              : one.strides() == other.strides() && one.is_non_overlapping_and_dense());
}

// Between the device and the host, where the two are the same block.
void move_block(const Queue& queue, const at::Tensor& to, const at::Tensor& from, bool waits) {
  const auto bytes = static_cast<i64>(to.nbytes());
  const at::Tensor& host = to.is_cpu() ? to : from;
  if (is_locked_for(queue.device(), host.const_data_ptr())) {
    queue.copy(to.mutable_data_ptr(), from.const_data_ptr(), bytes);
    waits ? queue.synchronize() : queue.keep_alive(std::make_shared<c10::Storage>(host.storage()));
  } else if (to.is_cpu()) {
    queue.download(to.mutable_data_ptr(), from.const_data_ptr(), bytes);
  } else {
    queue.upload(to.mutable_data_ptr(), from.const_data_ptr(), bytes);
  }
  if (to.is_cpu() && waits) raise_faults(queue.device());
}

void copy_between(const at::Tensor& to, const at::Tensor& from, bool waits) {
  if (to.numel() == 0 && !(to.is_cpu() && waits && Recorder::current() == nullptr)) return;
  const Queue queue = current_queue((to.is_privateuseone() ? to : from).device());
  if (to.numel() == 0) {  // It may be the result of a call with a bad index all the same.
    queue.synchronize();
    return raise_faults(queue.device());
  }
  const bool reaches_host = queue.device().info().uses_host_memory;
  const auto staging = [](c10::Device device, const at::Tensor& like) {
    return like.new_empty(like.sizes(), like.options().device(device));
  };
  if (to.is_cpu()) Recorder::refuse_download();
  if (from.is_cpu()) Recorder::refuse_upload();
  if (to.device() == from.device()) {
    at::assert_no_partial_overlap(to, from);
    convert(queue, to, from);
  } else if (!to.is_cpu() && !from.is_cpu()) {
    to.copy_(from.cpu());
  } else if (reaches_host) {
    convert(queue, to, from);
  } else if (is_same_block(to, from)) {
    move_block(queue, to, from, waits);
  } else {
    // What travels is dense, in the type that the device holds, which it is known to support.
    const at::Tensor& ours = to.is_cpu() ? from : to;
    const at::Tensor source = from.new_empty(from.sizes(), ours.scalar_type()).copy_(from);
    to.copy_(staging(to.device(), source).copy_(source));
  }
}

void copy_from(Call& call) {
  const at::Tensor& to = call.tensor("dst");
  if (call.schema().name() != "aten::_copy_from") to.resize_(call.tensor().sizes());
  at::assert_no_internal_overlap(to);
  const at::Tensor& from = call.tensor();
  copy_between(to, from.sizes() == to.sizes() ? from : from.expand(to.sizes()),
               !call.flag("non_blocking"));
  call.give(to);
}

void read_scalar(Call& call) {
  const at::Tensor& self = call.tensor();
  TORCH_CHECK(self.numel() > 0, "an empty tensor has no item");
  const at::Tensor host = at::detail::empty_cpu({}, self.scalar_type());
  call.queue().download(host.mutable_data_ptr(), self.const_data_ptr(),
                        static_cast<i64>(host.nbytes()));
  raise_faults(call.queue().device());
  call.give(host.item());
}

void fill(Call& call) {
  const at::Tensor& self = call.tensor();
  const c10::IValue& value = call["value"];
  call.give(self);
  if (self.numel() == 0) return;
  if (value.isTensor()) {
    TORCH_CHECK(value.toTensor().dim() == 0,
                "fill_ only supports 0-dimension value tensor but got tensor with ",
                value.toTensor().dim(), " dimensions.");
    if (value.toTensor().device() == self.device())
      return convert(call.queue(), self, value.toTensor().clone());
  }
  const at::Scalar number = value.isNone()     ? 0
                            : value.isTensor() ? value.toTensor().item()
                                               : value.toScalar();
  // PyTorch turns the number into the dtype's bits. It lets only a single 16-bit float overflow.
  if (self.numel() > 1) converted(number, self.scalar_type());
  const at::Tensor host = at::detail::scalar_tensor_static(number, self.scalar_type(), at::kCPU);
  const Tensor words = words_of(self);
  std::array<i64, 2> bits{};
  std::memcpy(bits.data(), host.const_data_ptr(), host.nbytes());
  if (host.nbytes() < 16) return copy(call.queue(), words, bits[0]);
  for (const int half : {0, 1})
    copy(call.queue(), words.selected(words.rank() - 1, half), bits[half]);
}

void concatenate(Call& call) {
  std::vector<at::Tensor> parts = call["tensors"].toTensorVector();
  TORCH_CHECK_VALUE(!parts.empty(), "torch.cat(): expected a non-empty list of Tensors");
  ScalarType dtype = parts[0].scalar_type();
  for (const at::Tensor& part : parts) dtype = c10::promoteTypes(dtype, part.scalar_type());
  // Empty vectors stand for nothing, whatever the others' shape.
  std::erase_if(parts, [](const at::Tensor& part) { return part.dim() == 1 && part.numel() == 0; });
  if (parts.empty()) return static_cast<void>(call.castable_result({0}, dtype));
  TORCH_CHECK(parts[0].dim() > 0, "a zero-dimensional tensor cannot be concatenated");
  const int dim = call.dim(parts[0]);
  Dims sizes = dims_of(parts[0].sizes());
  sizes[dim] = 0;
  for (const at::Tensor& part : parts) sizes[dim] += part.size(dim);
  const at::Tensor whole = call.castable_result(sizes, dtype);
  i64 first = 0;
  for (const at::Tensor& part : parts) {
    const Tensor place = call.view(whole).narrowed(dim, first, part.size(dim));
    TORCH_CHECK(part.sizes() == sizes_of(place.sizes),
                "Sizes of tensors must match except in dimension ", dim, ", but got ",
                parts[0].sizes(), " and ", part.sizes());
    at::assert_no_overlap(whole, part);
    copy(call.queue(), place, call.view(part));
    first += part.size(dim);
  }
}

void flip(Call& call) {
  const at::Tensor& self = call.tensor();
  const auto chosen = at::dim_list_to_bitset(call["dims"].toDimVector(), self.dim());
  Tensor turned = call.input();
  for (int d = 0; d < turned.rank(); ++d)
    turned = chosen[d] && !call["dims"].toListRef().empty() ? turned.flipped(d) : turned;
  copy(call.queue(), call.view(call.result_like(self)), turned);
}

void arange(Call& call) {
  const ScalarType dtype = call.destination()->scalar_type();
  const auto number = [&](const char* name) {
    const at::Scalar given = call[name].toScalar();
    return dtype == at::kLong ? Input(given.toLong()) : constant(given);
  };
  const Input first = number("start");
  const Input end = number("end");
  const Input stride = number("step");
  TORCH_CHECK(stride.real != 0, "step must be nonzero");
  TORCH_CHECK(std::isfinite(first.real) && std::isfinite(end.real),
              "unsupported range: ", first.real, " -> ", end.real);
  TORCH_CHECK((end.real - first.real) * stride.real >= 0,
              "upper bound and lower bound inconsistent with step sign");
  double count = std::ceil((end.real - first.real) / stride.real);
  if (dtype == at::kLong && count < 0x1p62) {
    count = static_cast<double>(ceil_div(abs(end.integer - first.integer), abs(stride.integer)));
  }
  TORCH_CHECK(count < 0x1p62, "invalid size, possible overflow?");
  const Dims sizes{static_cast<i64>(count)};
  const Tensor result = call.view(call.result(sizes, dtype));
  const Input places = Input::positions(sizes, {1});
  const bool wide = is_floating(result.dtype) && call.queue().device().info().has_float64;
  // For integers, this cuts off the fractions of the start and the step, as PyTorch does.
  map(call.queue(), kFunction<Add>, result, std::array{first, places, stride},
      wide ? DType::float64 : DType::int64);
}

// Lets Module.to() move a parameter in place, which keeps tied weights tied and optimizers valid.
void can_swap_data(Call& call) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) &&
           (tensor.is_privateuseone() || tensor.is_cpu() || tensor.is_cuda() || tensor.is_xpu());
  };
  call.give(is_plain(call.tensor()) && is_plain(call.tensor("from")));
}

const Operators kStorageOperators{
    {"_has_compatible_shallow_copy_type.", can_swap_data, Takes::anything},
    {"is_set_to. set_.source_Storage set_.source_Tensor", describe_as_on_cpu, Takes::anything},
    {"resize_.", resize, Takes::anything},
    {"set_. set_.source_Storage_storage_offset", set_storage, Takes::anything},
    {"_copy_from. _copy_from_and_resize.", copy_from, Takes::anything},
    {"_local_scalar_dense.", read_scalar, Takes::anything},
    {"fill_.Scalar fill_.Tensor zero_.", fill, Takes::anything},
    {"cat.out", concatenate, Takes::words},
    {"flip.", flip, Takes::words},
    {"arange.start_out", arange},
};

}  // namespace
}  // namespace smalt::shim
