#include "tensor/choice.hpp"

namespace smalt::tensor {
DType wider(DType one, DType other) {
  if (one == DType::float64 || other == DType::float64) return DType::float64;
  return is_floating(one) || is_floating(other) ? DType::float32 : DType::int64;
}

DType widest_type(const Queue& queue, const Tensor& result, Inputs inputs, DType least) {
  DType type = wider(least, result.dtype);
  for (const Input& input : inputs) {
    if (input.source == Source::memory) type = wider(type, input.tensor.dtype);
  }
  require_type(queue, type);
  return type;
}

DType type_for(const Queue& queue, const Function& function, const Tensor& result, Inputs inputs,
               DType least) {
  if (std::ssize(inputs) != function.arity) {
    throw std::invalid_argument(concat(function.name, " takes ", function.arity, " inputs"));
  }
  const bool real = function.domain == Domain::real || function.domain == Domain::floating;
  const DType type =
      widest_type(queue, result, inputs, real ? wider(least, DType::float32) : least);
  if (function.domain == Domain::integral && is_floating(type)) {
    throw TypeError(concat(function.name, " takes integers, not ", type));
  }
  return type;
}

Dims common_shape(const Tensor& result, Inputs inputs) {
  Dims shape = result.sizes;
  for (const Input& input : inputs) {
    const Dims& own = input.tensor.sizes;
    if (own.size() > 0 && own != shape) shape = broadcast(shape, own);
  }
  return shape;
}

// A specialised kernel moves 16 bytes of its widest operand at a time.
Choice specialise(const Queue& queue, Specialisation::Form form, const Function& function,
                  DType type, Walk& walk, Reduction reduction) {
  const Choice portable{nullptr, is_serial(queue) ? kSerialRun : 1, 256};
  auto* tuned = portable.run == 1 ? queue.device().tuned<TunedTensors>() : nullptr;
  if (tuned == nullptr) return portable;
  Layout& layout = walk.layout;
  Specialisation plan{form, function, type, 1, layout.inputs, {}, reduction};
  i64 largest = walk.sizes[0] * walk.rows * walk.far_count;
  int widest = 2;
  i64 offsets = 0;  // Of the runs, in elements, or'ed together.
  for (int k = 0; k <= layout.inputs; ++k) {
    Format& format = plan.formats.at(k) = layout.formats[k];
    const Operand& operand = walk.operands[k];
    // A lone element shares the kernel of a vector.
    const bool repeats = format.access == Access::repeated && walk.sizes[0] > 1;
    format.access = repeats && format.source == Source::memory ? Access::repeated : Access::strided;
    largest = std::max(largest, operand.extent);
    // Positions have no extent to tell how far they go.
    plan.is_huge |= format.source == Source::position;
    if (format.source != Source::memory || repeats) continue;
    widest = std::max(widest, size_of(format.dtype));
    offsets |= (reinterpret_cast<i64>(operand.data) / size_of(format.dtype) + operand.start) |
               i64{operand.strides[0] != 1};
    for (int d = 1; d < layout.rank; ++d) offsets |= operand.strides[d];
  }
  plan.run = 16 / widest;
  plan.is_huge |= largest >= kHugeCount;
  layout.packed = offsets % plan.run == 0;
  const Kernel* kernel = tuned->specialise(plan);
  return kernel == nullptr ? portable : Choice{kernel, plan.run, plan.largest_group()};
}

void stack_rows(Walk& walk, int length) {
  if (walk.layout.near < 2) return;
  walk.layout.stack = static_cast<i16>(std::clamp<i64>(length / walk.sizes[0], 1, walk.sizes[1]));
}

void find_steady_inputs(Walk& walk, int first, int last) {
  for (int k = 0; k < walk.layout.inputs; ++k) {
    const i64* const strides = walk.operands[k + 1].strides;
    if (std::count(strides + first, strides + last, 0) == last - first)
      walk.layout.steady |= 1 << k;
  }
}

TunedTensors* serial_kernels(const Queue& queue) {
  return is_serial(queue) ? queue.device().tuned<TunedTensors>() : nullptr;
}

TunedTensors* serial_kernels(const Queue& queue, i64 elements) {
  return elements > kSerialRun ? serial_kernels(queue) : nullptr;
}

LaunchShape shape_for_runs(const Queue& queue, i64 runs, i64 elements) {
  constexpr i64 kCostOfARun = 32;
  return shape_for_items(queue.device().info(), runs, kCostOfARun + elements / runs);
}

}  // namespace smalt::tensor
