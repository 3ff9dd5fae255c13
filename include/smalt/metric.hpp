// How clustering and codebooks compare a row with a centre.
#pragma once

#include "smalt/kernel/types.hpp"

namespace smalt {

enum class Metric : u8 {
  euclidean,
  // Euclidean, after rows and centres are scaled to unit length: a squared distance is 2 - 2 cos.
  // A row of zeros has no direction. It gets label 0, and counts as having no weight.
  cosine,
};

}  // namespace smalt
