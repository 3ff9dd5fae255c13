// The p-norm distances between rows, and their gradient.
#pragma once

#include "kernels/tensor/functions.hpp"
#include "kernels/tensor/lanes.hpp"

namespace smalt::tensor {

// Between each of [batch, rows, columns] and each of `others` rows. If the two are the same rows,
// the pairs may be `condensed` to those above the diagonal.
template <class T>
struct Distances {
  static constexpr const char* kHeader = "kernels/tensor/distances.hpp";
  static constexpr int kRun = kPortableRun;

  View<const T> one;
  // Forward, it is transposed, so that lanes are pairs. Backward, lanes are columns.
  View<const T> other;
  View<T> distances;
  View<const T> of_distances;  // These two are empty in the forward pass.
  View<T> of_one;
  i64 batch;
  i64 rows;
  i64 others;
  i64 columns;
  T p;
  bool condensed;

  SMALT_INLINE i64 lanes_in_row() const { return of_one.empty() ? others : columns; }

  void operator()(Group& group) const {
    const i64 runs = ceil_div(lanes_in_row(), kRun);
    for (i64 line : long_items(group, batch * rows * runs)) {
      const i64 first = take_digit(line, runs) * kRun;
      i64 matrix = line;
      const i64 row = take_digit(matrix, rows);
      const i64 end = min(first + kRun, lanes_in_row());
      of_one.empty() ? measure(matrix, row, condensed ? max(first, row + 1) : first, end)
                     : differentiate(matrix, row, first, end);
    }
  }

 private:
  SMALT_INLINE i64 pair(i64 matrix, i64 i, i64 j) const {
    if (!condensed) return (matrix * rows + i) * others + j;
    return min(i, j) * (2 * rows - min(i, j) - 1) / 2 + abs(i - j) - 1;
  }

  SMALT_INLINE void measure(i64 matrix, i64 row, i64 first, i64 end) const {
    const int count = static_cast<int>(end - first);
    if (count <= 0) return;
    T totals[kRun];
    for_lanes<kRun>(count, [&](int i) { totals[i] = 0; });
    const auto fold = [&](const auto& next) {
      for (i64 k = 0; k < columns; ++k) {
        const T own = one[(matrix * rows + row) * columns + k];
        const View<const T> theirs = other.slice((matrix * columns + k) * others + first, count);
        for_lanes<kRun>(count, [&](int i) { totals[i] = next(totals[i], abs(own - theirs[i])); });
      }
    };
    const bool is_largest = p == infinity<T>();
    if (p == 2) {
      fold([](T total, T gap) { return multiply_add(gap, gap, total); });
      for_lanes<kRun>(count, [&](int i) { totals[i] = sqrt(totals[i]); });
    } else if (p == 1 || is_largest) {  // As on the CPU, the largest gap is never a NaN.
      fold([=](T total, T gap) { return is_largest ? max(total, gap) : total + gap; });
    } else {
      fold([&](T total, T gap) { return total + (p == 0 ? min(ceil(gap), T{1}) : pow(gap, p)); });
      for_lanes<kRun>(p == 0 ? 0 : count, [&](int i) { totals[i] = pow(totals[i], 1 / p); });
    }
    const View<T> results = distances.slice(pair(matrix, row, first), count);
    for_lanes<kRun>(count, [&](int i) { results[i] = totals[i]; });
  }

  // Each of several largest gaps gets all of the gradient.
  SMALT_INLINE void differentiate(i64 matrix, i64 row, i64 first, i64 end) const {
    const int count = static_cast<int>(end - first);
    const i64 at = (matrix * rows + row) * columns + first;
    T totals[kRun];
    for_lanes<kRun>(count, [&](int i) { totals[i] = 0; });
    for (i64 j = 0; p != 0 && j < others; ++j) {
      if (condensed && j == row) continue;
      const T gradient = of_distances[pair(matrix, row, j)];
      const T distance = distances[pair(matrix, row, j)];
      const View<const T> theirs = other.slice((matrix * others + j) * columns + first, count);
      const auto add = [&](const auto& slope) {
        for_lanes<kRun>(count, [&](int i) { totals[i] += slope(one[at + i] - theirs[i]); });
      };
      if (p == 2) {
        add([factor = distance == 0 ? 0 : gradient / distance](T gap) { return factor * gap; });
      } else if (p == 1 || p == infinity<T>()) {
        add([=, least = p == 1 ? 0 : distance](T gap) {
          return abs(gap) >= least ? gradient * Sign::at(gap) : 0;
        });
      } else {
        add([&](T gap) {
          return gap == 0 ? 0 : gradient * copysign(pow(abs(gap) / distance, p - 1), gap);
        });
      }
    }
    for_lanes<kRun>(count, [&](int i) { of_one[at + i] = totals[i]; });
  }
};

}  // namespace smalt::tensor
