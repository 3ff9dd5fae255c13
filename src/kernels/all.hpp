// Every portable kernel, for back ends that compile ahead of time.
#pragma once

#include "kernels/kmeans/list.hpp"
#include "kernels/linalg/list.hpp"
#include "kernels/nn/list.hpp"
#include "kernels/tensor/list.hpp"
#include "kernels/tensor/moving_list.hpp"
#include "kernels/tensor/scientific_list.hpp"

namespace smalt {

using PortableKernels =
    decltype(linalg::Kernels{} + nn::Kernels{} + kmeans::Kernels{} + tensor::Kernels{} +
             tensor::MovingKernels{} + tensor::ScientificKernels{});

}  // namespace smalt
