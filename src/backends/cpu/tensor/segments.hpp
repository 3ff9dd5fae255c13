// Folds of segments, each of which a thread walks from its offset. Elements in no segment cost
// nothing, and the others need no index.
#pragma once

#include <numeric>

#include "backends/cpu/tensor/dense.hpp"
#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

// The elements are [outer, length, inner], and the totals [outer, count, inner].
template <class T>
struct WalkSegments {
  Dense<T> elements;
  T* totals;
  const i64* offsets;  // [outer, count + 1]
  i64 outer;
  i64 length;
  i64 count;
  i64 inner;
  tensor::Fold fold;
  bool spreads;  // Then each element becomes its segment's total.

  void operator()(Group& group) const {
    alignas(64) typename Dense<T>::Buffer buffer;
    for (const i64 segment : group.items(outer * count)) {
      const i64 line = tensor::quotient(segment, count);
      const i64 first = clamp(offsets[segment + line], i64{0}, length);
      const i64 places = clamp(offsets[segment + line + 1], first, length) - first;
      T* const total = totals + segment * inner;
      // A run is along the segment if its places are single elements, and otherwise within a place.
      for (i64 place = 0; place < (inner == 1 ? 1 : places); ++place) {
        for_dense_runs(inner == 1 ? places : inner, [&](i64 done, int size) {
          const i64 at = (line * length + first + place) * inner + done;
          if (spreads) {
            return elements.write(at, size, buffer, [&](T* run) {
              inner == 1 ? std::fill_n(run, size, *total) : std::copy_n(total + done, size, run);
            });
          }
          const T* const run = elements.read(at, size, buffer);
          tensor::with_fold<T>(fold, [&](auto combine) {
            if (inner == 1) {
              *total = std::accumulate(run, run + size, *total, combine);
            } else {
              std::transform(total + done, total + done + size, run, total + done, combine);
            }
          });
        });
      }
    }
  }
};

using SegmentWalks = KernelList<WalkSegments<float>, WalkSegments<double>>;

inline void launch_segments(const Queue& queue, const tensor::SegmentWalk& walk) {
  const int axis = walk.offsets.rank() - 1;
  const tensor::Dims& sizes = walk.elements.sizes;
  const auto launch = [&]<class T>(T) {
    const WalkSegments<T> kernel{.elements = Dense<T>(walk.elements),
                                 .totals = static_cast<T*>(walk.totals.data),
                                 .offsets = static_cast<i64*>(walk.offsets.data),
                                 .outer = sizes.product(0, axis),
                                 .length = sizes[axis],
                                 .count = walk.totals.sizes[axis],
                                 .inner = sizes.product(axis + 1),
                                 .fold = walk.fold.value_or(tensor::Fold::sum),
                                 .spreads = !walk.fold};
    queue.launch(kernel,
                 tensor::shape_for_runs(queue, kernel.outer * kernel.count, sizes.product()));
  };
  walk.totals.dtype == DType::float64 ? launch(double{}) : launch(float{});
}

}  // namespace smalt::cpu
