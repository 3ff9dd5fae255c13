// A model's architecture as C++ source, to be compiled into a user's kernel.
#pragma once

#include <span>
#include <string>

#include "smalt/backend/tuned_in_kernel.hpp"
#include "smalt/model.hpp"

namespace smalt::nn {

// `members` is the body of a struct, which an evaluator takes as its template argument:
//
//   kInputs, kShape, kFrequency   The model's inputs, its MlpShape, and SIREN's frequency or 1.
//   Operand                       Half, BFloat16 or float, by the precision.
//   kVarying                      The features from here on are one constant.
//   encode(encoder, x, features)  Writes all of a point's features, with their padding.
struct SMALT_API KernelPlan {
  std::string members;
  int inputs;
  int outputs;
  float frequency;

  // Equal architectures share one, which lasts as long as the process. Throws if the model is too
  // wide; `what` names it.
  static const KernelPlan& of(const Model& model, std::string_view what);
};

inline constexpr EvaluatorSource kPortableEvaluator{"smalt::nn::PortableEvaluator",
                                                    "kernels/in_kernel/evaluator.hpp"};

// Defines detail::Networks for a kernel with these plans.
SMALT_API std::string networks_source(const EvaluatorSource& evaluator,
                                      std::span<const KernelPlan* const> plans);

}  // namespace smalt::nn
