// What a back end may implement to make the matrix product faster, for networks and tensors alike.
#pragma once

#include "kernels/linalg/gemm.hpp"
#include "smalt/queue.hpp"

namespace smalt::linalg {

class TunedGemm {
 public:
  static constexpr const char* kName = "smalt::linalg::TunedGemm";

  virtual ~TunedGemm() = default;

  // If `precision` has 16 bits, the operands may be rounded to float16's precision, though not to
  // its range. Returning false, having launched nothing, leaves the work to the portable kernel.
  virtual bool multiply(const Queue& queue, const Gemm& product, DType precision) = 0;
};

}  // namespace smalt::linalg
