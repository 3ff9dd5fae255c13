// Labels for a few short centres. The assignment step's thresholds and Hamerly gaps would take
// longer than measuring every centre directly, with a row in each lane.
#pragma once

#include <atomic>

#include "backends/cpu/kmeans/panel.hpp"
#include "backends/cpu/kmeans/repeats.hpp"
#include "kernels/kmeans/codebook/results.hpp"

namespace smalt::cpu {

template <class T>
struct LabelDirectly : kmeans::Query<T> {
  using kmeans::Query<T>::centres;
  using kmeans::Query<T>::data;

  static constexpr const char* kVariant = "vector";
  static constexpr int kRows = 64;
  static constexpr int kMostColumns = 48;

  View<i32> labels;
  View<i32> nonfinite_flag;  // See Job::nonfinite_flag.

  void operator()(Group& group) const {
    const kmeans::Spans panels{data.rows.rows, kRows};
    alignas(kVectorBytes) T panel[kMostColumns * kRows];
    Repeats repeats;
    for (const i64 task : group.items(panels.count())) {
      const i64 first = panels.first(task);
      const auto count = static_cast<int>(panels.size(task));
      i32 listed[kRows];
      for (int lane = 0; lane < kRows; ++lane) listed[lane] = min(lane, count - 1);
      load_panel<T>(data.rows.row_range(first, data.rows.rows - first), listed, kRows, nullptr,
                    data.scale, panel);
      i32 found[kRows];
      const bool are_all_decided = decide(panel, found);
      for (int lane = 0; lane < count && !are_all_decided; ++lane) {
        if (found[lane] >= 0) continue;
        found[lane] = repeats.label(data.rows, first + lane, [&] { return resolve(first + lane); });
      }
      std::memcpy(&labels[first], found, count * sizeof(i32));
    }
  }

 private:
  // Gives -1 to the rows whose two least distances are close, or are not finite.
  SMALT_INLINE bool decide(const T* panel, i32* found) const {
    T best[kRows];
    T second[kRows];
    T label[kRows] = {};
    for (int lane = 0; lane < kRows; ++lane) best[lane] = second[lane] = infinity<T>();
    for (int centre = 0; centre < centres.count; ++centre) {
      constexpr int kVectors = 4;
      for (int start = 0; start < kRows; start += kVectors * kLanes<T>) {
        Vector<T> squares[kVectors] = {};
        for (int column = 0; column < centres.columns; ++column) {
          const T point = centres[centre](column) * data.scale;
          SMALT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Vector<T> difference =
                load(panel + column * kRows + start + v * kLanes<T>) - point;
            squares[v] = multiply_add(difference, difference, squares[v]);
          }
        }
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int at = start + v * kLanes<T>;
          const Vector<T> least = load(best + at);
          const auto wins = squares[v] < least;
          store<T>(second + at, vector_min(load(second + at), wins ? least : squares[v]));
          store<T>(best + at, wins ? squares[v] : least);
          store<T>(label + at, wins ? broadcast(static_cast<T>(centre)) : load(label + at));
        }
      }
    }
    // These sums have one rounding for each column, which may be more than distance() has.
    const T slack = 1 + centres.columns * kmeans::Real<T>::kEpsilon;
    i32 lowest = 0;
    for (int lane = 0; lane < kRows; ++lane) {
      found[lane] = static_cast<i32>(
          second[lane] > kmeans::close_limit(best[lane] * slack) ? label[lane] : -1);
      lowest = min(lowest, found[lane]);
    }
    return lowest == 0;
  }

  __attribute__((noinline)) int resolve(i64 row) const {
    if (kmeans::are_finite<T>(data.rows, row, {0, data.columns(), 1})) {
      return kmeans::nearest<kmeans::Solo>(data, row, centres, kmeans::EveryCentre{});
    }
    if (!nonfinite_flag.empty()) std::atomic_ref<i32>{nonfinite_flag[0]}.store(1);
    return 0;
  }
};

}  // namespace smalt::cpu
