// Choosing the type of a computation, and the kernel that does it.
#pragma once

#include "smalt/backend/tuned_tensors.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {

// The type that both are computed in together.
DType wider(DType one, DType other);
// The type that the tensors are computed in together, or `least` if that is wider.
DType widest_type(const Queue& queue, const Tensor& result, Inputs inputs, DType least);
// The same, once the function is known to take such inputs.
DType type_for(const Queue& queue, const Function& function, const Tensor& result, Inputs inputs,
               DType least);
Dims common_shape(const Tensor& result, Inputs inputs);

// From here on, specialised kernels count in 64 bits.
inline constexpr i64 kHugeCount = i64{1} << 30;

struct Choice {
  const Kernel* kernel;  // Null if the device does not specialise.
  int run;               // The elements that a member takes at a time.
  int largest_group;
};
// Also tells the walk whether it is packed.
Choice specialise(const Queue& queue, Specialisation::Form form, const Function& function,
                  DType type, Walk& walk, Reduction reduction = {});

// On a CPU, entering a run costs as much as dozens of elements. So one of `length` takes several
// rows, if they are short.
SMALT_API void stack_rows(Walk& walk, int length);
// Marks the inputs that stay the same while a member moves along dimensions `first` up to `last`.
void find_steady_inputs(Walk& walk, int first, int last);

// The device's own kernels for CPU threads, if it has any.
SMALT_API TunedTensors* serial_kernels(const Queue& queue);
// The same, if the work repays asking them.
SMALT_API TunedTensors* serial_kernels(const Queue& queue, i64 elements);

// For a kernel whose members loop over the runs, which have so many elements in all.
SMALT_API LaunchShape shape_for_runs(const Queue& queue, i64 runs, i64 elements);

}  // namespace smalt::tensor
