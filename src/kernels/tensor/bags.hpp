// Embedding bags: the sum, the mean or the maximum of each of many lists of a table's rows.
#pragma once

#include "kernels/tensor/alarm.hpp"
#include "kernels/tensor/lanes.hpp"

namespace smalt::tensor {

enum class BagMode : u8 { sum, mean, maximum };  // Numbered as in PyTorch.

template <class T>
struct Bags {
  static constexpr const char* kHeader = "kernels/tensor/bags.hpp";
  static constexpr int kRun = kPortableRun;

  Elements<T> table;  // May be narrow on any device, since few of its rows are read.
  i64 rows;
  i64 columns;
  i64 row_stride;
  View<const i64> indices;
  View<const i64> offsets;  // The last bag ends with the indices, unless there is one for that.
  View<const T> weights;    // May be empty.
  i64 ignored;
  BagMode mode;
  Elements<T> output;
  View<i64> sizes;
  View<i64> winners;  // The rows of the maxima.
  Alarm bad_index;
  Alarm bad_offset;

  void operator()(Group& group) const {
    const i64 runs = ceil_div(max(columns, i64{1}), kRun);
    for (i64 bag : group.items(sizes.size() * runs)) {
      const i64 column = take_digit(bag, runs) * kRun;
      const int count = static_cast<int>(min(columns - column, i64{kRun}));
      const i64 first = offsets[bag];
      i64 end = bag + 1 < offsets.size() ? static_cast<i64>(offsets[bag + 1]) : indices.size();
      if (first < 0 || end < first || end > indices.size() || (bag == 0 && first != 0)) {
        bad_offset.raise(group, end, indices.size());
        end = first;
      }
      T values[kRun];
      i64 best[kRun];
      for_lanes<kRun>(count, [&](int i) { values[i] = 0; });
      i64 size = 0;
      for (i64 k = first; k < end; ++k) {
        const i64 row = indices[k];
        const bool is_bad = row < 0 || row >= rows;
        if (is_bad) bad_index.raise(group, row, rows);
        if (is_bad || row == ignored) continue;
        const T weight = weights.empty() ? T{1} : static_cast<T>(weights[k]);
        table.template with_stored<is_same<T, float>>([&]<class S>(S) {
          const View<const S> from =
              table.template as<const S>().slice(row * row_stride + column, count);
          if (mode != BagMode::maximum) {
            return for_lanes<kRun>(count,
                                   [&](int i) { values[i] += weight * static_cast<T>(from[i]); });
          }
          for_lanes<kRun>(count, [&](int i) {  // As in PyTorch, a NaN counts only if it is first.
            const T value = static_cast<T>(from[i]);
            const bool wins = size == 0 || value > values[i];
            values[i] = wins ? value : values[i];
            best[i] = wins ? row : best[i];
          });
        });
        ++size;
      }
      const T divisor = static_cast<T>(mode == BagMode::mean ? max(size, i64{1}) : 1);
      const i64 own = bag * columns + column;
      for_lanes<kRun>(count, [&](int i) { output.store(own + i, values[i] / divisor); });
      for_lanes<kRun>(winners.empty() ? 0 : count,
                      [&](int i) { winners[own + i] = size == 0 ? -1 : best[i]; });
      if (column == 0) sizes[bag] = size;
    }
  }
};

}  // namespace smalt::tensor
