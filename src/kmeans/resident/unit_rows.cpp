#include "kmeans/resident/unit_rows.hpp"

#include <algorithm>

#include "kernels/kmeans/cosine/scale_rows.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {
namespace {

template <class T>
void mark_zero_rows(const Queue& queue, const MarkZeroRows<T>& kernel) {
  queue.launch(kernel, shape_for_items(queue.device().info(), kernel.is_zero.size()));
}

}  // namespace

template <class T>
UnitRows<T>::UnitRows(const Queue& queue, const Data<T>& data)
    : rows_(queue, data.rows.rows * data.rows.columns),
      weights_(queue, data.rows.rows),
      is_zero_(queue, data.rows.rows) {
  const int lanes = ScaleRows<T>::lanes_for(data.columns());
  LaunchShape shape = shape_for_items(queue.device().info(), data.rows.rows * lanes,
                                      4 * ceil_div(data.rows.columns, lanes));
  shape.group_size = ScaleRows<T>::kGroupSize;
  shape.scratch_bytes = ScaleRows<T>::kScratchBytes;
  queue.launch(ScaleRows<T>{data.rows, rows_.view(), is_zero_.view()}, shape);
  mark_zero_rows<T>(queue, {.is_zero = is_zero_.view(), .data = data, .weights = weights_.view()});
}

template <class T>
void UnitRows<T>::mend_labels(const Queue& queue, View<i32> labels) const {
  mark_zero_rows<T>(queue, {.is_zero = is_zero_.view(), .labels = labels});
}

template <class T>
void UnitRows<T>::mend_distances(const Queue& queue, const Matrix& distances) const {
  mark_zero_rows<T>(queue, {.is_zero = is_zero_.view(), .distances = distances});
}

template <class T>
std::vector<i64> scale_to_unit_length(std::span<T> rows, i64 columns) {
  std::vector<i64> zero_rows;
  for (i64 index = 0; index * columns < std::ssize(rows); ++index) {
    const std::span<T> row = rows.subspan(index * columns, columns);
    const auto scale =
        UnitScale<T>::of(static_cast<int>(columns), [&](i64 column) { return row[column]; });
    if (scale.is_zero()) zero_rows.push_back(index);
    for (i64 column = 0; column < columns; ++column) {
      row[column] = scale.is_zero() ? stand_in<T>(column, columns) : scale(row[column]);
    }
  }
  return zero_rows;
}

template <class T>
void require_directions(std::span<const T> centres, i64 columns) {
  for (i64 index = 0; index * columns < std::ssize(centres); ++index) {
    const std::span<const T> centre = centres.subspan(index * columns, columns);
    if (std::ranges::any_of(centre, [](T value) { return value != 0; })) continue;
    throw std::invalid_argument(concat("centre ", index, " is all zeros, but the cosine metric ",
                                       "needs a direction; give another in its place"));
  }
}

template <class T>
void scale_centres(std::span<T> centres, i64 columns) {
  require_directions<T>(centres, columns);
  scale_to_unit_length(centres, columns);
}

template class UnitRows<float>;
template class UnitRows<double>;
template std::vector<i64> scale_to_unit_length(std::span<float>, i64);
template std::vector<i64> scale_to_unit_length(std::span<double>, i64);
template void require_directions(std::span<const float>, i64);
template void require_directions(std::span<const double>, i64);
template void scale_centres(std::span<float>, i64);
template void scale_centres(std::span<double>, i64);

}  // namespace smalt::kmeans
