// A short cut for PyTorch's structured operators. Their functional and in-place forms run a meta
// function, which checks the arguments and lays out the results, and then dispatch to the out=
// form. That depends only on the arguments' shapes, types and numbers, so it is done once for each.
#pragma once

#include <functional>

#include "call.hpp"

namespace smalt::shim {

// Runs an out= form on the top of the stack.
using OutKernel = std::function<void(const c10::OperatorHandle&, torch::jit::Stack*)>;

// Whether `form` is such a form of `out`, and has no kernel of ours.
bool delegates_to(const c10::OperatorHandle& form, const c10::OperatorHandle& out);
torch::CppFunction short_cut_to(const c10::OperatorHandle& out, OutKernel kernel);

}  // namespace smalt::shim
