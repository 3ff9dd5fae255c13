// Remembers the labels of rows that tied. Ties come from discrete values, such as one-hot codes,
// and such rows repeat, so most need no precise distances of their own.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/kmeans/data.hpp"

namespace smalt::cpu {

// For one thread, one matrix and one set of centres.
class Repeats {
 public:
  // The table is cleared only when it is first needed.
  Repeats() {}  // NOLINT(modernize-use-equals-default)

  // The label of an earlier row with the same bytes, or else search(), which may be -1.
  template <class Search>
  SMALT_INLINE int label(const Matrix& rows, i64 row, const Search& search) {
    if (rows.column_stride != 1) return search();
    Entry& entry = find(rows, row);
    if (entry.label < 0) entry.label = search();
    return entry.label;
  }

 private:
  static constexpr int kBits = 10;
  static constexpr int kProbes = 3;

  struct Entry {
    i32 row;
    i32 label;
  };

  // A row that is new takes the first free place of a few, or else the last of them.
  SMALT_OUTLINED Entry& find(const Matrix& rows, i64 row) {
    constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15;
    if (!is_cleared_) std::ranges::fill(entries_, Entry{0, -1});
    is_cleared_ = true;
    const i64 size = size_of(rows.dtype);
    const i64 bytes = rows.columns * size;
    const auto start = [&](i64 index) {
      return static_cast<const u8*>(rows.data) + rows.offset(index, 0) * size;
    };
    u64 hash = 0;
    u64 factor = kGoldenRatio;
    i64 done = 0;
    for (u64 word = 0; done + 8 <= bytes; done += 8, factor += 2 * kGoldenRatio) {
      std::memcpy(&word, start(row) + done, 8);
      hash += (word ^ word >> 29) * factor;
    }
    for (; done < bytes; ++done) hash = (hash << 8 | hash >> 56) + start(row)[done];
    Entry* entry = &entries_[(hash ^ hash >> 32) * kGoldenRatio >> (64 - kBits)];
    for (const Entry* const last = entry + kProbes - 1; entry->label >= 0; ++entry) {
      if (std::memcmp(start(row), start(entry->row), bytes) == 0) return *entry;
      if (entry == last) break;
    }
    return *entry = {static_cast<i32>(row), -1};
  }

  Entry entries_[(1 << kBits) + kProbes];
  bool is_cleared_ = false;
};

}  // namespace smalt::cpu
