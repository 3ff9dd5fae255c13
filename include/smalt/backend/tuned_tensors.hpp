// What a back end may implement to make tensor operators faster. It may decline any call, and the
// portable kernels then do the work.
#pragma once

#include "kernels/tensor/reduce.hpp"
#include "tensor/operators.hpp"

namespace smalt::tensor {

// A kernel, and all that may be compiled into it.
struct Specialisation {
  enum class Form : u8 { map, map_each, reduce, step_each };

  Form form;
  Function function;
  DType type;
  int run;
  int inputs;
  std::array<Format, kOperands> formats;  // Of each access, only whether it is repeated counts.
  Reduction reduction;
  bool is_huge = false;  // Whether a count or an offset may need more than 30 bits.

  // The most members that a group may be asked to have.
  int largest_group() const { return form != Form::reduce ? 256 : reduction.along ? 1024 : 512; }
};

// Dense tensors, whose segments lie along the last dimension of the int64 offsets. The totals have
// the elements' compute_type(), which is floating, and are not empty.
struct SegmentWalk {
  Tensor elements;
  Tensor totals;
  Tensor offsets;
  std::optional<Fold> fold;  // Into the totals. Without one, each element becomes its total.
};

class TunedTensors {
 public:
  static constexpr const char* kName = "smalt::tensor::TunedTensors";

  virtual ~TunedTensors() = default;

  // A Map, MapEach, Reduce or StepEach with this plan, or null.
  virtual const Kernel* specialise(const Specialisation& /*plan*/) { return nullptr; }

  // These are for a device whose groups are CPU threads. The first three do what a Move, a Map or a
  // folding Reduce would. A fold's near dimensions are the reduced ones.
  virtual bool move(const Queue& /*queue*/, const Walk& /*walk*/) { return false; }
  virtual bool map(const Queue& /*queue*/, const Expression& /*expression*/, DType /*type*/) {
    return false;
  }
  virtual bool fold(const Queue& /*queue*/, const Expression& /*expression*/, DType /*type*/,
                    Fold /*fold*/, i64 /*divisor*/) {
    return false;
  }
  virtual bool normalize(const Queue& /*queue*/, const Normalization& /*task*/) { return false; }
  virtual bool differentiate(const Queue& /*queue*/, const NormalizationGradients& /*task*/) {
    return false;
  }
  virtual bool walk_segments(const Queue& /*queue*/, const SegmentWalk& /*walk*/) { return false; }
  // Fills a dense int64 tensor with the origins of a stable, lexicographic sort of a matrix's rows.
  virtual bool sort_rows(const Queue& /*queue*/, const Tensor& /*origins*/,
                         const Tensor& /*rows*/) {
    return false;
  }
  // Of dense tensors: int64 places, and values and `x` that have one compute_type().
  virtual bool running_extreme(const Queue& /*queue*/, Fold /*fold*/, const Tensor& /*values*/,
                               const Tensor& /*places*/, const Tensor& /*x*/, int /*dim*/) {
    return false;
  }
  // Of dense tensors: int64 counts, and edges and values that have one compute_type().
  virtual bool search(const Queue& /*queue*/, const Tensor& /*counts*/, const Tensor& /*edges*/,
                      const Tensor& /*values*/, bool /*passes_equal*/) {
    return false;
  }

  // Whether multiply() takes large products of this type.
  virtual bool multiplies(Device /*device*/, DType /*dtype*/) const { return true; }

  // Shapes have been checked, none is empty, and an addend has the result's.
  virtual bool multiply(const Queue& /*queue*/, const Product& /*product*/) { return false; }
  virtual bool multiply_with_epilogue(const Queue& /*queue*/, const Product& /*product*/,
                                      Epilogue /*epilogue*/) {
    return false;
  }
  // Of 16-bit operands, with a result and an addend of float32.
  virtual bool multiply_into_float32(const Queue& /*queue*/, const Product& /*product*/) {
    return false;
  }
  virtual bool convolve(const Queue& /*queue*/, const Convolution& /*convolution*/) {
    return false;
  }
  // One of float32's kind, over planes, with one filter for each channel. It adds the bias.
  virtual bool convolve_depthwise(const Queue& /*queue*/, const Convolution& /*convolution*/,
                                  const std::optional<Tensor>& /*bias*/) {
    return false;
  }
};

}  // namespace smalt::tensor
