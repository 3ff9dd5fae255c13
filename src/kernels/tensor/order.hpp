// Scans and searches, over dense lines.
#pragma once

#include "kernels/tensor/fold.hpp"
#include "kernels/tensor/lanes.hpp"

namespace smalt::tensor {

// Scans the middle dimension of [outer, length, inner] in chunks. A first launch writes only the
// chunks' totals; once those are scanned too, a second starts each chunk from the one before.
template <class T>
struct Scan {
  static constexpr const char* kHeader = "kernels/tensor/order.hpp";

  View<const T> values;
  View<T> results;  // Empty in a first launch. May be the values.
  View<T> totals;   // [outer, chunks, inner]
  i64 length;
  i64 inner;
  i64 chunk;
  Fold fold;
  bool logarithms;  // A sum of values that are given and wanted as logarithms.

  void operator()(Group& group) const {
    if constexpr (is_real<T>) {
      if (logarithms) return scan(group, [](T a, T b) { return LogAddExp::at(a, b); });
    }
    if constexpr (target::Member::kSerial) {
      with_fold<T>(fold, [&](auto combine) { scan(group, combine); });
    } else if (fold == Fold::sum) {
      scan(group, [](T a, T b) { return a + b; });
    } else {
      scan(group, [&](T a, T b) { return folded(fold, a, b); });
    }
  }

 private:
  template <class Combine>
  SMALT_INLINE void scan(const Group& group, const Combine& combine) const {
    constexpr i64 kWorthVectors = 8;
    const Range<i64> items = group.items(values.size() / length * ceil_div(length, chunk));
    if constexpr (target::Member::kSerial) {
      if (inner >= kWorthVectors) {
        for (i64 item = *items.begin(); item < *items.end();) {
          item += scan_columns<kSerialRun>(item, *items.end() - item, combine);
        }
        return;
      }
    }
    for (const i64 item : items) scan_columns<1>(item, 1, combine);
  }

  // Takes up to `most` items that are neighbouring columns, and returns how many.
  template <int N, class Combine>
  SMALT_INLINE int scan_columns(i64 item, i64 most, const Combine& combine) const {
    i64 outer = item;
    const i64 column = take_digit(outer, inner);
    const i64 first = take_digit(outer, ceil_div(length, chunk)) * chunk;
    const i64 line = outer * length * inner + column;
    const i64 end = min(first + chunk, length);
    const int count = N == 1 ? 1 : static_cast<int>(min(min(most, inner - column), i64{N}));
    T total[N];
    const auto each = [&](const auto& body) SMALT_LOOP_BODY { for_lanes<N>(count, body); };
    const auto add = [&](i64 i) SMALT_LOOP_BODY {
      each([&](int j) { total[j] = combine(total[j], values[line + i * inner + j]); });
    };
    const auto put = [&](const View<T>& to, i64 at)
                         SMALT_LOOP_BODY { each([&](int j) { to[at + j] = total[j]; }); };
    each([&](int j) { total[j] = values[line + first * inner + j]; });
    if (results.empty()) {
      for (i64 i = first + 1; i < end; ++i) add(i);
      put(totals, item);
      return count;
    }
    if (first > 0) each([&](int j) { total[j] = combine(totals[item - inner + j], total[j]); });
    put(results, line + first * inner);
    for (i64 i = first + 1; i < end; ++i) {
      add(i);
      put(results, line + i * inner);
    }
    return count;
  }
};

// The first place in each line that holds its wanted value, which must be there. One member takes a
// line, a block at a time, as suits a CPU; or a block of lines, if they lie side by side.
template <class T>
struct FindFirst {
  static constexpr const char* kHeader = "kernels/tensor/order.hpp";

  static constexpr int kBlock = 64;

  View<const T> lines;  // [outer, length, inner]
  View<const T> wanted;
  View<i64> places;
  i64 inner;

  constexpr i64 items() const { return wanted.size() / inner * ceil_div(inner, kBlock); }

  void operator()(Group& group) const {
    const i64 length = lines.size() / wanted.size();
    if (inner > 1) return find_across(group, length);
    for (const i64 item : long_items(group, wanted.size())) {
      const View<const T> line = lines.slice(item * length, length);
      const T value = wanted[item];
      i64 place = 0;
      for (; place + kBlock < length; place += kBlock) {
        int found = 0;
        for (int i = 0; i < kBlock; ++i) found |= Same::at<T>(line[place + i], value) != 0;
        if (found != 0) break;
      }
      while (place + 1 < length && Same::at<T>(line[place], value) == 0) ++place;
      places[item] = place;
    }
  }

 private:
  // Few rows hold any wanted value, so each is first tested as a whole.
  void find_across(const Group& group, i64 length) const {
    for (i64 outer : long_items(group, items())) {
      const i64 first = take_digit(outer, ceil_div(inner, kBlock)) * kBlock;
      const i64 count = min(inner - first, i64{kBlock});
      const View<const T> values = wanted.slice(outer * inner + first, count);
      const View<i64> found = places.slice(outer * inner + first, count);
      for (i64 place = length - 1; place >= 0; --place) {
        const View<const T> row = lines.slice((outer * length + place) * inner + first, count);
        int any = 0;
        for (i64 i = 0; i < count; ++i) any |= Same::at<T>(row[i], values[i]) != 0;
        for (i64 i = 0; i < count && any != 0; ++i)
          found[i] = Same::at<T>(row[i], values[i]) != 0 ? place : static_cast<i64>(found[i]);
      }
    }
  }
};

// For each value, how many of its line's sorted edges come before it. NaN comes after all.
template <class T>
struct Search {
  static constexpr const char* kHeader = "kernels/tensor/order.hpp";

  View<const T> edges;
  View<const T> values;
  View<i64> counts;
  i64 length;    // Of a line of edges.
  i64 per_line;  // Values.
  bool passes_equal;

  void operator()(Group& group) const {
    for (const i64 item : group.items(values.size())) {
      i64 line = item;
      take_digit(line, per_line);
      const T value = values[item];
      i64 first = 0;
      for (i64 size = length; size > 0;) {
        const T edge = edges[line * length + first + size / 2];
        const i64 passes = !((edge > value) | ((edge == value) & !passes_equal));
        first += (size / 2 + 1) & -passes;
        size = (size - passes) / 2;
      }
      counts[item] = first;
    }
  }
};

}  // namespace smalt::tensor
