// Pooling, resizing and sampling, over tensors of [images, channels, z, y, x]. They are fastest
// when all are dense, or all dense with their channels last.
#pragma once

#include <optional>

#include "kernels/tensor/grid_sample.hpp"
#include "kernels/tensor/pad.hpp"
#include "tensor/tensor.hpp"

namespace smalt::tensor {

// Whether they are dense in that order, and not in the usual one.
SMALT_API bool has_channels_last(const Tensor& images);
SMALT_API Tensor empty_images(const Queue& queue, DType dtype, const Dims& sizes,
                              bool channels_last);

SMALT_API void pool_maxima(const Queue& queue, const Windows& windows, const Tensor& input,
                           const Tensor& output, const Tensor& places);

SMALT_API void pad(const Queue& queue, const std::array<Margin, 3>& margins, bool reflects,
                   const Tensor& input, const Tensor& output);

using Filter = FilterOf<double>;
using Filters = std::array<Filter, 3>;

// Integers are averaged exactly and then truncated; other filters round them.
SMALT_API void resample(const Queue& queue, const Filters& filters, const Tensor& input,
                        const Tensor& output);
SMALT_API void resample_gradient(const Queue& queue, const Filters& filters, const Tensor& of_input,
                                 const Tensor& of_output);

struct GridSampling {
  Tensor input;
  Tensor grid;     // [images, z, y, x, 2 or 3]
  Tensor samples;  // The result, unless gradients are wanted, and then its gradient.
  Sampling sampling;
  std::optional<Tensor> of_grid;
  std::optional<Tensor> of_input;  // Only with the grid's.
  bool deterministic = false;
};
SMALT_API void sample_grid(const Queue& queue, const GridSampling& task);

// Moves each window of `images` to or, summing, from `patches`: [channels, taps, images, windows].
SMALT_API void move_patches(const Queue& queue, const Windows& windows, const Tensor& images,
                            const Tensor& patches, bool adjoint);

}  // namespace smalt::tensor
