// The tensor operators' faster paths. Those that return a bool may decline.
#pragma once

#include "smalt/backend/tuned_tensors.hpp"

namespace smalt::cuda {

KernelSource specialised_source(const tensor::Specialisation& plan);
// For a kernel whose tiles run along `slide`.
KernelSource depthwise_source(DType dtype, tensor::Convolution::Unknown unknown,
                              const tensor::Slide& slide);

bool launch_depthwise(const Queue& queue, const tensor::Convolution& convolution,
                      const std::optional<tensor::Tensor>& bias);
bool multiply_with_cublas(const Queue& queue, const tensor::Product& product,
                          tensor::Epilogue epilogue);
bool convolve_with_cudnn(const Queue& queue, const tensor::Convolution& convolution);

// The libraries' fastest kernels need each row to be adjacent and to start on 16 bytes.
bool has_aligned_rows(const tensor::Tensor& tensor);
// Such a tensor with another's shape and type. It has memory only if there is a queue.
tensor::Tensor with_aligned_rows(const tensor::Tensor& like, const Queue* queue);

}  // namespace smalt::cuda
