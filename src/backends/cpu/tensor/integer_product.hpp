// The matrix product of integers up to 32 bits, in their own width. The sums wrap, so their low
// bits depend on no higher ones, nor on the sign.
#pragma once

#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

// The tensors are dense. The inner loop runs along a row of the result, or if `right` is
// transposed, along the terms of one element.
template <class Word>
struct IntegerProduct {
  using Sum = std::conditional_t<sizeof(Word) == 1, u16, Word>;  // Vectors multiply no bytes.
  static constexpr i64 kColumns = 512;                           // Of a task.

  Word* result;
  const Word* left;
  const Word* right;
  i64 batch;
  i64 rows;
  i64 columns;
  i64 depth;
  bool is_transposed;

  i64 tasks() const { return batch * ceil_div(columns, kColumns) * rows; }

  void operator()(Group& group) const {
    const i64 strips = ceil_div(columns, kColumns);
    for (const i64 task : group.items(tasks())) {
      const i64 strip = tensor::quotient(task, rows);
      const i64 matrix = tensor::quotient(strip, strips);
      const i64 row = task + (matrix - strip) * rows;
      const i64 first = (strip - matrix * strips) * kColumns;
      const i64 count = min(columns - first, kColumns);
      const Word* const factors = left + row * depth;
      const Word* const others = right + matrix * depth * columns;
      Sum sums[kColumns];
      if (is_transposed) {
        for (i64 j = 0; j < count; ++j) sums[j] = dot(factors, others + (first + j) * depth);
      } else {
        std::fill_n(sums, count, 0);
        for (i64 k = 0; k < depth; ++k) {
          const Word* const from = others + k * columns + first;
          for (i64 j = 0; j < count; ++j) sums[j] += times(factors[k], from[j]);
        }
      }
      std::copy_n(sums, count, result + row * columns + first);
    }
  }

 private:
  static SMALT_INLINE Sum times(Word a, Word b) { return static_cast<Sum>(u32{a} * u32{b}); }

  SMALT_INLINE Sum dot(const Word* one, const Word* other) const {
    Sum sum = 0;
    for (i64 k = 0; k < depth; ++k) sum += times(one[k], other[k]);
    return sum;
  }
};

using IntegerProducts = KernelList<IntegerProduct<u8>, IntegerProduct<u16>, IntegerProduct<u32>>;

inline bool launch_integer_product(const Queue& queue, const tensor::Product& product) {
  using tensor::Tensor;
  constexpr i64 kWorthVectors = 32;
  const Tensor& result = product.result;
  const DType dtype = result.dtype;
  const i64 depth = product.left.sizes[2];
  if (dtype == DType::boolean || size_of(dtype) == 8 ||
      std::max(depth, result.sizes[2]) < kWorthVectors) {
    return false;
  }
  const bool transposes = depth > result.sizes[2];
  const Tensor left = densely(queue, product.left, dtype);
  const Tensor right =
      densely(queue, transposes ? product.right.transposed(1, 2) : product.right, dtype);
  const bool is_direct = !product.addend && product.alpha == 1 && result.is_dense();
  const Tensor sums = is_direct ? result : Tensor::empty(queue, dtype, result.sizes);
  const auto launch = [&]<class Word>(Word) {
    const IntegerProduct<Word> kernel{static_cast<Word*>(sums.data),
                                      static_cast<Word*>(left.data),
                                      static_cast<Word*>(right.data),
                                      sums.sizes[0],
                                      sums.sizes[1],
                                      sums.sizes[2],
                                      depth,
                                      transposes};
    queue.launch(kernel, tensor::shape_for_runs(queue, kernel.tasks(), sums.count() * depth / 8));
  };
  size_of(dtype) == 1 ? launch(u8{}) : size_of(dtype) == 2 ? launch(u16{}) : launch(u32{});
  if (!is_direct) {
    tensor::map<tensor::Combine>(queue, result, sums, product.alpha,
                                 product.addend ? tensor::Input(*product.addend) : 0, product.beta);
  }
  return true;
}

}  // namespace smalt::cpu
