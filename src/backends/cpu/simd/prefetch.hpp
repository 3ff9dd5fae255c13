// Hiding the wait for memory behind arithmetic.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::cpu {

// Cache lines that will be needed soon. Asking for them all at once would stall the core, so a busy
// loop asks for a few at a time.
class PrefetchQueue {
 public:
  void clear() { next_ = end_ = 0; }

  // Takes as much as it has room for.
  void add(const Matrix& matrix) {
    const Matrix runs = matrix.column_stride == 1 ? matrix : matrix.transposed();
    if (runs.column_stride != 1) return;
    const bool gapless = runs.row_stride == runs.columns;
    const i64 bytes = (gapless ? runs.extent() : runs.columns) * size_of(runs.dtype);
    for (i64 run = 0; run < (gapless ? 1 : runs.rows); ++run) {
      const auto* start = static_cast<const u8*>(runs.row_range(run, 1).data);
      const i64 count = min(ceil_div(bytes, kLineBytes), kCapacity - end_);
      for (i64 line = 0; line < count; ++line) lines_[end_ + line] = start + line * kLineBytes;
      end_ += count;
    }
  }

  template <int Count>
  SMALT_INLINE void advance() {
    if (next_ + Count > end_) return;
    for (int i = 0; i < Count; ++i) __builtin_prefetch(lines_[next_ + i], 0, 2);
    next_ += Count;
  }

 private:
  static constexpr i64 kLineBytes = 64;
  static constexpr i64 kCapacity = 2048;

  const u8* lines_[kCapacity];
  i64 next_ = 0;
  i64 end_ = 0;
};

}  // namespace smalt::cpu
