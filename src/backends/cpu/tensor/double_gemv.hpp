// The float64 product of a matrix and a vector or two. The matrix is read in place, along whichever
// of its dimensions is dense.
#pragma once

#include "backends/cpu/simd/fold_lanes.hpp"
#include "backends/cpu/tensor/double_product.hpp"

namespace smalt::cpu {

struct DoubleGemv : DoubleOperands {
  static constexpr i64 kMostRows = 256;  // Of a task.
  static constexpr i64 kDepth = 512;     // Terms that are summed before they join a total.

  i64 task_rows;

  i64 tasks() const { return batch * ceil_div(rows, task_rows); }
  bool is_by_dots() const { return left.strides[1] == 1 && (left.strides[2] != 1 || depth > rows); }

  void operator()(Group& group) const {
    const i64 down = ceil_div(rows, task_rows);
    for (const i64 task : group.tasks(tasks())) {
      const i64 matrix = task / down;
      const i64 row = task % down * task_rows;
      const i64 height = min(rows - row, task_rows);
      for (i64 column = 0; column < columns; ++column) {
        double totals[kMostRows];
        std::fill_n(totals, height, 0.0);
        for (i64 first = 0; first < depth; first += kDepth) {
          const i64 terms = min(depth - first, kDepth);
          const Factor from = right.from(matrix, first, column);
          double copied[kDepth];
          for (i64 k = 0; from.strides[1] != 1 && k < terms; ++k) copied[k] = from.at(k, 0);
          const double* vector = from.strides[1] == 1 ? from.data : copied;
          const Factor part = left.from(matrix, first, row);
          is_by_dots() ? add_dots(part, vector, terms, height, totals)
                       : add_columns(part, vector, terms, height, totals);
        }
        const Factor to = result.from(matrix, row, column);
        const Factor earlier = addend.from(matrix, row, column);
        for (i64 i = 0; i < height; ++i) put(totals[i], to, earlier, beta, i, 0);
      }
    }
  }

 private:
  static void add_dots(const Factor part, const double* vector, i64 terms, i64 height,
                       double* totals) {
    constexpr i64 kStep = kLanes<double>;
    for (i64 i = 0; i < height; ++i) {
      const double* values = &part.at(0, i);
      Vector<double> sums[2] = {};
      i64 k = 0;
      for (; k + 2 * kStep <= terms; k += 2 * kStep) {
        sums[0] = multiply_add(load(values + k), load(vector + k), sums[0]);
        sums[1] = multiply_add(load(values + k + kStep), load(vector + k + kStep), sums[1]);
      }
      double sum = fold_lanes<double>(sums[0] + sums[1], std::plus())[0];
      for (; k < terms; ++k) sum += values[k] * vector[k];
      totals[i] += sum;
    }
  }

  // Four at a time, since each pass loads and stores the sums.
  static void add_columns(const Factor part, const double* vector, i64 terms, i64 height,
                          double* totals) {
    double sums[kMostRows];
    std::fill_n(sums, height, 0.0);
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

inline bool launch_double_gemv(const Queue& queue, const tensor::Product& product) {
  constexpr i64 kValuesPerTask = 1 << 15;
  constexpr i64 kFewTasks = 8;
  constexpr i64 kWorthThreads = 1 << 20;
  DoubleGemv kernel{DoubleOperands(product), DoubleGemv::kMostRows};
  if (kernel.columns > kernel.rows) kernel.transpose();
  if (kernel.is_by_dots()) {
    kernel.task_rows = std::min(ceil_div(kValuesPerTask, kernel.depth), DoubleGemv::kMostRows);
  } else if (kernel.left.strides[2] != 1) {
    return false;
  }
  // A reduction can share one long sum among threads.
  const i64 values = kernel.batch * kernel.rows * kernel.depth;
  if (kernel.tasks() < kFewTasks && values > kWorthThreads) return false;
  queue.launch(kernel, tensor::shape_for_runs(queue, kernel.tasks(), values));
  return true;
}

}  // namespace smalt::cpu
