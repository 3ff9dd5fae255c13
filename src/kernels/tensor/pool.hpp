// Maximum pooling. An average is linear, so it is a filter of resample.hpp.
#pragma once

#include "kernels/tensor/lanes.hpp"
#include "kernels/tensor/windows.hpp"

namespace smalt::tensor {

// As in PyTorch, the first of equal maxima wins, and the last NaN.
template <class T>
struct MaxPool {
  static constexpr const char* kHeader = "kernels/tensor/pool.hpp";

  Elements<T> input;
  Elements<T> output;
  View<i64> places;  // Of the maxima, within their planes.
  Sweep sweep;
  Windows windows;

  void operator()(Group& group) const {
    sweep.for_each(group, [&]<int N>(const Lanes<N>& lanes) {
      const Range<int> zs = windows.z.inside(lanes.z);
      const Range<int> ys = windows.y.inside(lanes.y);
      const Range<int> xs = windows.x.inside(lanes.x);
      // A dilated window can miss the input altogether.
      const i64 first =
          min(windows.input_row(*zs.begin(), *ys.begin()) + *xs.begin(), windows.input_size() - 1);
      T largest[N];
      i64 best[N];
      for_lanes<N>(lanes.loaded(), [&](int i) {
        largest[i] = identity<T>(Fold::maximum);
        best[i] = first;
      });
      for (const int z : zs) {
        for (const int y : ys) {
          for (const int x : xs) {
            const i64 place = windows.input_row(z, y) + x;
            lanes.load(input, place * sweep.channels, [&](int i, T value) {
              const i64 wins = (value > largest[i]) | is_nan(value);
              best[i] += (place - best[i]) & -wins;  // A branch would be a coin's toss.
              largest[i] = Maximum::at(value, largest[i]);
            });
          }
        }
      }
      for_lanes<N>(lanes.count, [&](int i) {
        output.store(lanes.output_of(i), largest[i]);
        places[lanes.output_of(i)] = best[i];
      });
    });
  }
};

}  // namespace smalt::tensor
