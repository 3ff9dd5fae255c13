// The arguments of TensorMarks, which the host fills in.
#pragma once

#include "kernels/kmeans/half_copy.hpp"
#include "kernels/kmeans/seeding/marks.hpp"

namespace smalt::cuda {

struct MarkingArguments {
  kmeans::Marking marking;  // Its marks are zero at first.
  View<const kmeans::HalfBlock> rows;
  View<const kmeans::HalfBlock> candidates;
  View<const kmeans::RowRounding> roundings;
  kmeans::FilterBound<float> bound;
  float scale;  // The frame's.
};

}  // namespace smalt::cuda
