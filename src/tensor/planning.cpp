#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

i64 constant_bits(const Input& input, DType type) {
  if (type == DType::float64) return bit_cast<i64>(input.real);
  if (type == DType::float32) return bit_cast<u32>(static_cast<float>(input.real));
  return is_floating(input.tensor.dtype) ? static_cast<i64>(input.real) : input.integer;
}

// Everything but the strides.
Operand operand_of(const Tensor& tensor) {
  i64 below = 0;
  i64 above = 0;
  for (int d = 0; d < tensor.rank(); ++d) {
    (tensor.strides[d] < 0 ? below : above) += (tensor.sizes[d] - 1) * abs(tensor.strides[d]);
  }
  return {static_cast<u8*>(tensor.data) - below * size_of(tensor.dtype), below + above + 1, below};
}

}  // namespace

void require_type(const Queue& queue, DType type) {
  const DeviceInfo& device = queue.device().info();
  if (type == DType::float64 && !device.has_float64) {
    throw TypeError(concat(device.name, " has no float64; use float32"));
  }
}

void require_shape(const Dims& given, const Dims& expected, std::string_view what) {
  if (given != expected) {
    throw std::invalid_argument(concat(what, " has shape ", given, ", but must have ", expected));
  }
}

Axes::Axes(const Dims& shape, const Tensor& result, Inputs inputs, u32 marked)
    : shape_(shape), result_(result), inputs_(inputs) {
  for (int d = shape.size() - 1; d >= 0; --d) {
    if (shape[d] == 1) continue;
    Axis axis{shape[d], (marked >> d & 1) != 0, {}};
    for (int k = 0; k <= std::ssize(inputs); ++k) {
      const Tensor& tensor = k == 0 ? result : inputs[k - 1].tensor;
      const int own = d - (shape.size() - tensor.rank());
      if (own >= 0 && tensor.sizes[own] != 1) axis.strides[k] = tensor.strides[own];
    }
    int at = count_++;
    for (; at > 0 && is_faster(axis, axes_[at - 1]); --at) axes_[at] = axes_[at - 1];
    axes_[at] = axis;
  }
  int merged = 0;
  for (int a = 0; a < count_; ++a) {
    if (merged > 0 && continues(axes_[merged - 1], axes_[a])) {
      axes_[merged - 1].size *= axes_[a].size;
    } else {
      axes_[merged++] = axes_[a];
    }
  }
  count_ = merged;
}

// The first operand that moves along both decides.
bool Axes::is_faster(const Axis& one, const Axis& other) const {
  for (int k = 0; k <= std::ssize(inputs_); ++k) {
    const i64 a = abs(one.strides[k]);
    const i64 b = abs(other.strides[k]);
    if (a != 0 && b != 0 && a != b) return a < b;
  }
  return false;
}

bool Axes::continues(const Axis& inner, const Axis& outer) const {
  for (int k = 0; k <= std::ssize(inputs_); ++k) {
    if (outer.strides[k] != inner.strides[k] * inner.size) return false;
  }
  return inner.marked == outer.marked;
}

i64 Axes::elements(bool marked) const {
  i64 total = 1;
  for (int a = 0; a < count_; ++a) total *= axes_[a].marked == marked ? axes_[a].size : 1;
  return total;
}

Walk Axes::walk(DType type, bool marked_are_near) const {
  if (!fits_kernel()) {
    throw std::invalid_argument(concat("tensors of shape ", shape_, " have more than ",
                                       kMaxRank - 1,
                                       " dimensions that cannot be merged; make them contiguous, "
                                       "or work on fewer dimensions at a time"));
  }
  Walk walk{};
  Layout& layout = walk.layout;
  layout.inputs = static_cast<int>(inputs_.size());
  walk.operands[0] = operand_of(result_);
  layout.formats[0] = {result_.dtype, Source::memory};
  for (int k = 1; k <= layout.inputs; ++k) {
    const Input& input = inputs_[k - 1];
    layout.formats[k] = {input.source == Source::memory ? input.tensor.dtype : type, input.source};
    if (input.source == Source::memory) walk.operands[k] = operand_of(input.tensor);
    if (input.source == Source::constant) walk.operands[k].start = constant_bits(input, type);
  }

  layout.rank = 0;
  for (const bool marked : {marked_are_near, !marked_are_near}) {
    for (const Axis& axis : std::span(axes_).first(count_)) {
      if (axis.marked != marked) continue;
      for (int k = 0; k <= layout.inputs; ++k)
        walk.operands[k].strides[layout.rank] = axis.strides[k];
      walk.sizes[layout.rank++] = axis.size;
    }
    if (layout.rank == 0) walk.sizes[layout.rank++] = 1;
    if (marked == marked_are_near) layout.near = layout.rank;
  }
  walk.rows = elements(marked_are_near) / walk.sizes[0];
  walk.far_count = elements(!marked_are_near);
  for (int k = 0; k <= layout.inputs; ++k) {
    const i64 stride = walk.operands[k].strides[0];
    layout.formats[k].access = stride == 0   ? Access::repeated
                               : stride == 1 ? Access::adjacent
                                             : Access::strided;
  }
  return walk;
}

}  // namespace smalt::tensor
