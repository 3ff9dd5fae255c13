// Prints an expression graph as a kernel.
#pragma once

#include "kernels/tensor/fused/plan.hpp"
#include "smalt/launch.hpp"
#include "tensor/fusion/expression_graph.hpp"

namespace smalt::tensor {

// `accesses` says how each operand lies along the run axis. Only numbers, enumerations and the
// library's own names reach the source.
SMALT_API KernelSource fused_source(const ExpressionGraph& graph, const fused::Plan& plan,
                                    std::span<const Access> accesses);

}  // namespace smalt::tensor
