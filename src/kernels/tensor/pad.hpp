// Padding images with their own elements.
#pragma once

#include "kernels/tensor/lanes.hpp"

namespace smalt::tensor {

// Along one dimension.
struct Margin {
  int before = 0;  // May be negative.
  int size = 1;    // Of the input.

  // Where an output comes from, if the edge is a mirror or if it is repeated.
  SMALT_INLINE int source(int o, bool reflects) const {
    const int last = size - 1;
    return reflects ? last - abs(last - abs(o - before)) : clamp(o - before, 0, last);
  }
};

template <class T>
struct Pad {
  static constexpr const char* kHeader = "kernels/tensor/pad.hpp";

  Elements<T> input;
  Elements<T> output;
  Sweep sweep;
  Margin z;
  Margin y;
  Margin x;
  bool reflects;

  void operator()(Group& group) const {
    if constexpr (target::Member::kSerial) {
      for (const i64 row : group.items(sweep.planes * sweep.depth * sweep.height)) pad_row(row);
    } else {
      sweep.for_each(group, [&]<int N>(const Lanes<N>& lanes) {
        const i64 place = source_row(lanes.z, lanes.y) + x.source(lanes.x, reflects);
        T values[N];
        lanes.load(input, place * sweep.channels, [&](int i, T value) { values[i] = value; });
        for_lanes<N>(lanes.count, [&](int i) { output.store(lanes.output_of(i), values[i]); });
      });
    }
  }

 private:
  SMALT_INLINE i64 source_row(int k, int j) const {
    return (i64{z.source(k, reflects)} * y.size + y.source(j, reflects)) * x.size;
  }

  // The middle of a row is one block.
  void pad_row(i64 row) const {
    const i64 channels = sweep.channels;
    T* const to = static_cast<T*>(output.data) + row * sweep.width * channels;
    const int j = static_cast<int>(take_digit(row, sweep.height));
    const int k = static_cast<int>(take_digit(row, sweep.depth));
    const T* const from =
        static_cast<T*>(input.data) + (row * sweep.input_places + source_row(k, j)) * channels;
    for (int o = 0; o < sweep.width;) {
      const bool is_inside = o >= x.before && o < x.before + x.size;
      const int count = is_inside ? min(x.before + x.size, sweep.width) - o : 1;
      const T* const first = from + x.source(o, reflects) * channels;
      if (count * channels == 1) {
        to[o] = *first;
      } else {
        __builtin_memcpy(to + o * channels, first, count * channels * sizeof(T));
      }
      o += count;
    }
  }
};

}  // namespace smalt::tensor
