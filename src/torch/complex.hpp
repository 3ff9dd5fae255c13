// Complex tensors, which the other bodies know nothing of.
#pragma once

#include "call.hpp"

namespace smalt::shim {

// Runs a call that involves complex numbers, if there is a way to. Otherwise changes nothing.
bool run_complex(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Gives a finished tensor of any dtype as the next result, or copies it to the destination.
void deliver(Call& call, const at::Tensor& result);

}  // namespace smalt::shim
