// Products that would be mostly padding in tiles: of tiny matrices, and of a matrix and a vector or
// two. They read their factors in place.
#pragma once

#include "backends/cpu/simd/fold_lanes.hpp"
#include "backends/cpu/tensor/product_operands.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::cpu {

template <class T>
struct TinyProducts {
  static constexpr i64 kMostTerms = 128;  // In all of one matrix's sums.

  ProductOperands<T> operands;

  void operator()(Group& group) const {
    const ProductOperands<T> all = operands;
    for (const i64 matrix : group.items(all.batch)) {
      const auto of = [&](const StridedBatch<T>& batch) { return batch.from(matrix, 0, 0); };
      for (i64 i = 0; i < all.rows; ++i) {
        for (i64 j = 0; j < all.columns; ++j) {
          T sum = 0;
          for (i64 k = 0; k < all.depth; ++k) sum += of(all.left).at(k, i) * of(all.right).at(k, j);
          all.put(sum, of(all.result), of(all.addend), all.beta, i, j);
        }
      }
    }
  }
};

// Goes along whichever of the matrix's dimensions is dense.
template <class T>
struct ThinProduct {
  static constexpr i64 kMostRows = 256;  // Of a task.
  static constexpr i64 kDepth = 512;     // Terms that are summed before they join a total.

  ProductOperands<T> all;
  i64 task_rows;

  i64 tasks() const { return all.batch * ceil_div(all.rows, task_rows); }
  bool is_by_dots() const {
    return all.left.strides[1] == 1 && (all.left.strides[2] != 1 || all.depth > all.rows);
  }

  void operator()(Group& group) const {
    const i64 down = ceil_div(all.rows, task_rows);
    for (const i64 task : group.tasks(tasks())) {
      const i64 matrix = task / down;
      const i64 row = task % down * task_rows;
      const i64 height = min(all.rows - row, task_rows);
      for (i64 column = 0; column < all.columns; ++column) {
        T totals[kMostRows];
        std::fill_n(totals, height, T{0});
        for (i64 first = 0; first < all.depth; first += kDepth) {
          const i64 terms = min(all.depth - first, kDepth);
          const Factor from = all.right.from(matrix, first, column);
          T copied[kDepth];
          for (i64 k = 0; from.strides[1] != 1 && k < terms; ++k) copied[k] = from.at(k, 0);
          const T* vector = from.strides[1] == 1 ? from.data : copied;
          const Factor part = all.left.from(matrix, first, row);
          is_by_dots() ? add_dots(part, vector, terms, height, totals)
                       : add_columns(part, vector, terms, height, totals);
        }
        const Factor to = all.result.from(matrix, row, column);
        const Factor earlier = all.addend.from(matrix, row, column);
        for (i64 i = 0; i < height; ++i) all.put(totals[i], to, earlier, all.beta, i, 0);
      }
    }
  }

 private:
  using Factor = StridedBatch<T>;

  static void add_dots(const Factor part, const T* vector, i64 terms, i64 height, T* totals) {
    constexpr i64 kStep = kLanes<T>;
    for (i64 i = 0; i < height; ++i) {
      const T* values = &part.at(0, i);
      Vector<T> sums[2] = {};
      i64 k = 0;
      for (; k + kStep <= terms; k += kStep) {
        sums[0] = multiply_add(load(values + k), load(vector + k), sums[0]);
        std::swap(sums[0], sums[1]);  // Two chains hide half the latency.
      }
      T sum = fold_lanes<T>(sums[0] + sums[1], std::plus())[0];
      for (; k < terms; ++k) sum += values[k] * vector[k];
      totals[i] += sum;
    }
  }

  // Four at a time, since each pass loads and stores the sums.
  static void add_columns(const Factor part, const T* vector, i64 terms, i64 height, T* totals) {
    T sums[kMostRows];
    std::fill_n(sums, height, T{0});
    const auto column = [&](i64 k) { return &part.at(k, 0); };
    i64 k = 0;
    for (; k + 4 <= terms; k += 4) {
      for (i64 i = 0; i < height; ++i) {
        sums[i] += (column(k)[i] * vector[k] + column(k + 1)[i] * vector[k + 1]) +
                   (column(k + 2)[i] * vector[k + 2] + column(k + 3)[i] * vector[k + 3]);
      }
    }
    for (; k < terms; ++k) {
      for (i64 i = 0; i < height; ++i) sums[i] += column(k)[i] * vector[k];
    }
    for (i64 i = 0; i < height; ++i) totals[i] += sums[i];
  }
};

using ThinProducts =
    KernelList<TinyProducts<float>, TinyProducts<double>, ThinProduct<float>, ThinProduct<double>>;

template <class T>
bool launch_thin_product(const Queue& queue, const tensor::Product& product) {
  constexpr i64 kValuesPerTask = 1 << 15;
  constexpr i64 kFewTasks = 8;
  constexpr i64 kWorthThreads = 1 << 20;
  ProductOperands<T> all(product);
  const i64 terms = all.rows * all.columns * all.depth;
  if (terms <= TinyProducts<T>::kMostTerms) {
    tensor::launch_items(queue, TinyProducts<T>{all}, all.batch, 4 * terms);
    return true;
  }
  if (all.columns > all.rows) all.transpose();
  ThinProduct<T> kernel{all, ThinProduct<T>::kMostRows};
  // In float32, TiledProduct does better with all but one vector's short dots.
  const bool is_thin = is_same<T, double> ? all.columns < 3
                                          : all.columns == 1 && kernel.is_by_dots() &&
                                                all.depth >= kLanes<T> && all.depth < 128;
  if (!is_thin) return false;
  if (kernel.is_by_dots()) {
    kernel.task_rows = std::min(ceil_div(kValuesPerTask, all.depth), kernel.task_rows);
  } else if (all.left.strides[2] != 1) {
    return false;
  }
  // A reduction can share one long sum among threads.
  const i64 values = all.batch * all.rows * all.depth;
  if (kernel.tasks() < kFewTasks && values > kWorthThreads) return false;
  queue.launch(kernel, tensor::shape_for_runs(queue, kernel.tasks(), values));
  return true;
}

}  // namespace smalt::cpu
