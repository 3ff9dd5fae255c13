// What a back end may implement to make Fourier transforms and factorisations faster, usually with
// a vendor's library. It may decline any call, and the portable kernels then do the work.
#pragma once

#include "tensor/factoring.hpp"

namespace smalt::tensor {

class TunedFourier {
 public:
  static constexpr const char* kName = "smalt::tensor::TunedFourier";

  virtual ~TunedFourier() = default;
  // The input must keep its values.
  virtual bool transform(const Queue& queue, const FourierTransform& task) = 0;
};

class TunedFactoring {
 public:
  static constexpr const char* kName = "smalt::tensor::TunedFactoring";

  virtual ~TunedFactoring() = default;
  // Is offered only matrices that are too few and too large for the portable kernels.
  virtual bool factor(const Queue& queue, const Factoring& task) = 0;
};

}  // namespace smalt::tensor
