#include "tensor/complex.hpp"

#include "smalt/backend/tuned_scientific.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

template <class T>
Complex<T> narrowed_to(std::complex<double> z) {
  return {static_cast<T>(z.real()), static_cast<T>(z.imag())};
}

template <class T>
typename ComplexMap<T>::Operand kernel_operand(const ComplexOperand& given) {
  typename ComplexMap<T>::Operand operand{.constant = narrowed_to<T>(given.constant),
                                          .is_complex = given.is_complex};
  if (given.tensor.data == nullptr) return operand;
  operand.values = extent_of<T>(given.tensor, given.is_complex);
  std::ranges::copy(given.tensor.strides, operand.strides);
  return operand;
}

bool has_small_factors(i64 length) {
  while (length > 1 && radix_for(length) > 0) length /= radix_for(length);
  return length == 1;
}

// A circular convolution holds a linear one of `length` values if it is about twice as long.
i64 padded_length(i64 length) {
  if (has_small_factors(length)) return length;
  i64 padded = round_up(2 * length - 1, 16);
  while (!has_small_factors(padded)) padded += 16;
  return padded;
}

// Transforms lines of `length` that are `inner` numbers apart.
template <class T>
void transform_lines(const Queue& queue, Fourier<T> kernel) {
  constexpr i64 kTileBytes = 1 << 20;  // Within a processor's second cache, where that is possible.
  constexpr i64 kMostLanes = 32;
  constexpr i64 kWorkspaceBytes = 256 << 20;
  kernel.padded = padded_length(kernel.points());
  const i64 lanes = kTileBytes / (4 * kernel.padded * i64{sizeof(T)});
  kernel.lanes = std::min(std::clamp<i64>(std::bit_floor<u64>(lanes), 1, kMostLanes), kernel.lines);
  const DeviceInfo& device = queue.device().info();
  const i64 bytes = kernel.workspace_size() * i64{sizeof(T)};
  const i64 groups = std::min({ceil_div(kernel.lines, kernel.lanes),
                               i64{device.compute_units} * (is_serial(queue) ? 1 : 4),
                               ceil_div(kWorkspaceBytes, bytes)});
  const Buffer<T> workspaces(queue, groups * kernel.workspace_size());
  kernel.workspaces = workspaces.view();
  queue.launch(kernel, {groups});
}

// A dense batch of complex matrices as real ones of twice the width.
Tensor flattened(const Tensor& dense) {
  return dense.viewed({dense.sizes[0], dense.sizes[1], 2 * dense.sizes[2]});
}

// Each number of `right` becomes the block [[re, im], [-im, re]].
void multiply_by_blocks(const Queue& queue, const Tensor& result, const Tensor& left,
                        const Tensor& right, bool allows_tf32) {
  const i64 batch = right.sizes[0];
  const i64 depth = right.sizes[1];
  const i64 columns = right.sizes[2];
  const Tensor blocks = Tensor::empty(queue, right.dtype, {batch, depth, 2, columns, 2});
  copy(queue, blocks.selected(2, 0), right);
  map<Negate>(queue, blocks.selected(2, 1).selected(3, 0), right.selected(3, 1));
  copy(queue, blocks.selected(2, 1).selected(3, 1), right.selected(3, 0));
  multiply(queue, {.result = flattened(result),
                   .left = flattened(densely(queue, left, left.dtype)),
                   .right = blocks.viewed({batch, 2 * depth, 2 * columns}),
                   .allows_tf32 = allows_tf32});
}

// The real and the imaginary parts of `left` become rows of their own, which gives the four
// products of parts.
void multiply_by_parts(const Queue& queue, const Tensor& result, const Tensor& left,
                       const Tensor& right, bool allows_tf32) {
  const i64 batch = left.sizes[0];
  const i64 rows = left.sizes[1];
  const i64 depth = left.sizes[2];
  const i64 columns = right.sizes[2];
  const Tensor parts = Tensor::empty(queue, left.dtype, {batch, rows, 2, depth});
  copy(queue, parts, left.transposed(2, 3));
  const Tensor terms = Tensor::empty(queue, left.dtype, {batch, rows, 2, columns, 2});
  multiply(queue, {.result = terms.viewed({batch, 2 * rows, 2 * columns}),
                   .left = parts.viewed({batch, 2 * rows, depth}),
                   .right = flattened(densely(queue, right, right.dtype)),
                   .allows_tf32 = allows_tf32});
  const auto term = [&](int of_left, int of_right) {
    return terms.selected(2, of_left).selected(3, of_right);
  };
  map<Add>(queue, result.selected(3, 0), term(0, 0), term(1, 1), -1);
  map<Add>(queue, result.selected(3, 1), term(0, 1), term(1, 0), 1);
}

}  // namespace

void require_real_type(const Queue& queue, DType dtype) {
  if (dtype != DType::float32 && dtype != DType::float64) {
    throw TypeError(concat("this takes float32 or float64, real or complex, but not ", dtype));
  }
  require_type(queue, dtype);
}

void map_complex(const Queue& queue, ComplexFunction function, const ComplexOperand& result,
                 std::span<const ComplexOperand> inputs, std::complex<double> factor) {
  constexpr i64 kSerialRun = 1024;
  const Dims& sizes = result.tensor.sizes;
  if (sizes.product() == 0) return;
  with_real_type(queue, result.tensor.dtype, [&]<class T>(T) {
    if (sizes.size() > ComplexMap<T>::kRank) {
      throw std::invalid_argument(concat("complex arithmetic takes ", ComplexMap<T>::kRank,
                                         " dimensions that cannot be merged, but not ",
                                         sizes.size(), "; make the tensors contiguous"));
    }
    ComplexMap<T> kernel{.result = kernel_operand<T>(result),
                         .sizes = {1},
                         .rank = sizes.size(),
                         .arity = static_cast<int>(inputs.size()),
                         .factor = narrowed_to<T>(factor),
                         .function = function};
    std::ranges::transform(inputs, kernel.inputs, kernel_operand<T>);
    std::ranges::copy(sizes, kernel.sizes);
    kernel.run = is_serial(queue) ? std::min(kSerialRun, kernel.sizes[0]) : 1;
    kernel.items = ceil_div(kernel.sizes[0], kernel.run) * sizes.product(1);
    launch_items(queue, kernel, kernel.items, 8 * kernel.run);
  });
}

// One real product, which reads the larger factor in place if that is dense either way round.
// NOLINTNEXTLINE(misc-no-recursion): once, for the product of the transposes.
void multiply_complex(const Queue& queue, const Tensor& result, const Tensor& left,
                      const Tensor& right, bool allows_tf32) {
  const i64 rows = left.sizes[1];
  const i64 columns = right.sizes[2];
  const i64 depth = left.sizes[2];
  const auto is_column_major = [](const Tensor& factor) {
    return factor.transposed(1, 2).is_dense() && !factor.is_dense();
  };
  if (rows < columns ? is_column_major(right)
                     : columns < std::min(rows, depth) && is_column_major(left)) {
    const Staged turned(queue, result.transposed(1, 2), result.dtype);
    multiply_complex(queue, *turned, right.transposed(1, 2), left.transposed(1, 2), allows_tf32);
    return turned.finish();
  }
  const bool has_few_rows = rows < std::min(columns, depth);
  (has_few_rows ? multiply_by_parts : multiply_by_blocks)(queue, result, left, right, allows_tf32);
}

// The last length first, since a real input's spectrum is halved there. A group has read its lines
// before it writes them, so the further lengths are transformed in place.
void transform(const Queue& queue, const FourierTransform& task) {
  if (task.output.count() == 0) return;
  with_real_type(queue, task.input.dtype, [&]<class T>(T) {
    auto* tuned = queue.device().tuned<TunedFourier>();
    if (tuned != nullptr && tuned->transform(queue, task)) return;
    const int last = task.lengths.size();
    for (int d = last; d > 0; --d) {
      const i64 inner = task.output.sizes.product(d + 1, last + 1);
      transform_lines<T>(queue, {.input = (d == last ? task.input : task.output).view<T>(),
                                 .output = task.output.view<T>(),
                                 .length = task.lengths[d - 1],
                                 .lines = task.output.sizes.product(0, d) * inner,
                                 .inner = inner,
                                 .scale = static_cast<T>(d == 1 ? task.scale : 1),
                                 .kind = d == last ? task.kind : FourierKind::complex,
                                 .inverse = task.inverse});
    }
  });
}

}  // namespace smalt::tensor
