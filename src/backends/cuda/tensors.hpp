// The tensor operators' faster paths. Those that return a bool may decline.
#pragma once

#include "tensor/tuned.hpp"

namespace smalt::cuda {

KernelSource specialised_source(const tensor::Specialisation& plan);
bool multiply_with_cublas(const Queue& queue, const tensor::Product& product);
bool convolve_with_cudnn(const Queue& queue, const tensor::Convolution& convolution);

}  // namespace smalt::cuda
