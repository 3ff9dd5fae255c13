// TrySeeds for the arithmetic in which each number has its own exponent.
#pragma once

#include "kernels/kmeans/seeding/rounds.hpp"

namespace smalt::kmeans {

// Even among fill values most rows are ordinary: their weights and distances are far from both ends
// of T's range as they stand. A tile measures all the rows unscaled, and ordinary ones are summed
// in T. Only the others pay for exponents.
template <class T, class Tile = StagedTile<T>>
struct TrySeedsUnbounded {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/unbounded.hpp";
  static constexpr const char* kVariant = Tile::kVariant;

  RowDistribution<T, Unbounded<T>> distribution;
  Points<T> points;
  bool is_first;
  Tasks tasks;

  void operator()(Group& group) const {
    const Data<T> unscaled{distribution.data.rows, {}, 1, 1};
    Tile tile(group, unscaled);
    const View<T> squares = group.scratch<T>(kPointsPerBatch * tile.rows());
    for (const i64 span : group.tasks(distribution.spans.count())) {
      if (!tasks.has(span)) continue;
      const Spans tiles{distribution.spans.size(span), tile.rows()};
      for (int first = 0; first < points.count; first += kPointsPerBatch) {
        const int batch = min(kPointsPerBatch, points.count - first);
        Totals totals{};
        for (i64 index = 0; index < tiles.count(); ++index) {
          const i64 first_row = distribution.spans.first(span) + tiles.first(index);
          const auto count = static_cast<int>(tiles.size(index));
          tile.measure(first_row, count, points, first, squares);
          T sums[kPointsPerBatch] = {};
          for (const int slot : group.each(count)) {
            const auto measured = [&](int point) -> T {
              return squares[point * tile.rows() + slot];
            };
            add_row(first_row + slot, first, batch, measured, sums, totals);
          }
          for (int point = 0; point < batch; ++point) totals.ordinary[point] += sums[point];
        }
        for (int point = first == 0 ? 1 : 0; point < batch; ++point) {
          const Scaled<T> mass =
              group.sum(Scaled<T>::of(totals.ordinary[point]) + totals.others[point]);
          if (group.rank() == 0)
            distribution.masses[(first + point - 1) * distribution.spans.count() + span] = mass;
        }
      }
    }
  }

 private:
  // An ordinary number is within this many powers of two of 1.
  static constexpr int kOrdinary = Real<T>::kBias * 3 / 8;

  struct Totals {
    Wide<T> ordinary[kPointsPerBatch];
    Scaled<T> others[kPointsPerBatch];
  };

  // Adds a row's masses for a batch of points, whose distances from the tile are measured(point).
  template <class Measured>
  SMALT_INLINE void add_row(i64 row, int first, int batch, const Measured& measured, T* sums,
                            Totals& totals) const {
    const T weight = distribution.data.weight(row);
    const bool is_fresh = is_first && first == 0;
    Scaled<T> closest =
        is_fresh || weight == 0 ? Scaled<T>{} : Scaled<T>(distribution.closest[row]);
    if (is_fresh) {
      if (weight != 0) closest = square_of(row, 0, measured(0));
      distribution.closest[row] = closest;
    }
    if (closest.value.high == 0) return;
    const auto nearer = [&](int point) {
      const Scaled<T> square = square_of(row, first + point, measured(point));
      return square < closest ? square : closest;
    };
    const auto is_ordinary = [&] { return abs(closest.exponent) < kOrdinary; };
    const auto plain = [&] { return closest.value.high * power_of_two<T>(closest.exponent); };
    if (first == 0 && !(is_ordinary() && measured(0) >= plain()))
      distribution.closest[row] = closest = nearer(0);

    const bool row_is_ordinary = is_ordinary() && abs(leading_exponent(weight)) < kOrdinary;
    const T limit = plain();
    for (int point = first == 0 ? 1 : 0; point < batch; ++point) {
      if (row_is_ordinary && measured(point) > power_of_two<T>(-kOrdinary)) {
        sums[point] += weight * min(limit, measured(point));
      } else {
        totals.others[point] += distribution.mass(row, nearer(point));
      }
    }
  }

  SMALT_INLINE Scaled<T> square_of(i64 row, int point, T measured) const {
    if (measured > least_reliable_square<T>(points.columns) && is_finite(measured))
      return Unbounded<T>::square_of(measured);
    return measure_again(row, point);
  }

  Scaled<T> measure_again(i64 row, int point) const {
    const Matrix own{
        &points.values.data()[points.offset(point, 0)], 1, points.columns, 0, kQuad, dtype_of<T>};
    return Unbounded<T>::template square<Solo>(distribution.data, row, RowAt<T>{own, 0});
  }
};

}  // namespace smalt::kmeans
