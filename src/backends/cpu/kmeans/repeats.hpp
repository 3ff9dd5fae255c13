// Remembers the labels of rows that tied. Ties come from discrete values, such as one-hot codes,
// and such rows repeat, so most need no precise distances of their own.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/kmeans/data.hpp"

namespace smalt::cpu {

// Of a sequence of words. No product waits for the one before.
class Hash {
 public:
  SMALT_INLINE void add(u64 word) {
    sum_ += (word ^ word >> 29) * factor_;
    factor_ += 2 * kGoldenRatio;
  }
  SMALT_INLINE u32 value() const { return (sum_ ^ sum_ >> 32) * kGoldenRatio >> 32; }
  SMALT_INLINE i64 below(i64 limit) const { return value() * limit >> 32; }

 private:
  static constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15;

  u64 sum_ = 0;
  u64 factor_ = kGoldenRatio;
};

// For one thread, one matrix and one set of centres.
class Repeats {
 public:
  // The table is cleared only when it is first needed.
  Repeats() {}  // NOLINT(modernize-use-equals-default)

  // The label of an earlier row with the same bytes, or else search(), which may be -1.
  template <class Search>
  SMALT_INLINE int label(const Matrix& rows, i64 row, const Search& search) {
    return label(rows, row, hash_of(rows, row), search);
  }
  // The same for a caller that has a quicker hash of the row.
  template <class Search>
  SMALT_INLINE int label(const Matrix& rows, i64 row, Hash hash, const Search& search) {
    if (rows.column_stride != 1) return search();
    Entry& entry = find(rows, row, hash);
    if (entry.label < 0) entry.label = search();
    return entry.label;
  }

 private:
  static constexpr int kSlots = 1024;
  static constexpr int kProbes = 3;

  struct Entry {
    i32 row;
    i32 label;
    u32 hash;  // Spares a look at a row that has left the cache.
  };

  static SMALT_INLINE const u8* start_of(const Matrix& rows, i64 row) {
    return static_cast<const u8*>(rows.data) + rows.offset(row, 0) * size_of(rows.dtype);
  }

  SMALT_OUTLINED static Hash hash_of(const Matrix& rows, i64 row) {
    const u8* const start = start_of(rows, row);
    const i64 bytes = rows.column_stride == 1 ? rows.columns * size_of(rows.dtype) : 0;
    Hash hash;
    i64 done = 0;
    for (u64 word = 0; done + 8 <= bytes; done += 8) {
      std::memcpy(&word, start + done, 8);
      hash.add(word);
    }
    u64 rest = 0;
    for (; done < bytes; ++done) rest = rest << 8 | start[done];
    hash.add(rest);
    return hash;
  }

  // A row that is new takes the first free place of a few, or else the last of them.
  SMALT_OUTLINED Entry& find(const Matrix& rows, i64 row, Hash hash) {
    if (!is_cleared_) std::ranges::fill(entries_, Entry{0, -1, 0});
    is_cleared_ = true;
    const i64 bytes = rows.columns * size_of(rows.dtype);
    Entry* entry = &entries_[hash.below(kSlots)];
    for (const Entry* const last = entry + kProbes - 1; entry->label >= 0; ++entry) {
      if (entry->hash == hash.value() &&
          std::memcmp(start_of(rows, row), start_of(rows, entry->row), bytes) == 0)
        return *entry;
      if (entry == last) break;
    }
    return *entry = {static_cast<i32>(row), -1, hash.value()};
  }

  Entry entries_[kSlots + kProbes];
  bool is_cleared_ = false;
};

}  // namespace smalt::cpu
