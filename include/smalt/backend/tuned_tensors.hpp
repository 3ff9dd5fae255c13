// What a back end may implement to make tensor operators faster. It may decline any call, and the
// portable kernels then do the work.
#pragma once

#include "tensor/operators.hpp"

namespace smalt::tensor {

// The arguments of Specialised.
struct Specialisation {
  Function function;
  DType type;
  int run;
  bool whole_runs;
  Layout layout;
  std::optional<Reduction> reduction;
  bool for_each = false;
};

class TunedTensors {
 public:
  static constexpr const char* kName = "smalt::tensor::TunedTensors";

  virtual ~TunedTensors() = default;

  // A Map, MapEach or Reduce with this plan, or null.
  virtual const Kernel* specialise(const Specialisation& /*plan*/) { return nullptr; }

  // Shapes have been checked, none is empty, and an addend has the result's.
  virtual bool multiply(const Queue& /*queue*/, const Product& /*product*/) { return false; }
  virtual bool convolve(const Queue& /*queue*/, const Convolution& /*convolution*/) {
    return false;
  }
  virtual bool attend(const Queue& /*queue*/, const Attention& /*attention*/, bool /*only_plan*/) {
    return false;
  }
};

}  // namespace smalt::tensor
