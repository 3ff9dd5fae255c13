// The portable kernels of the tensor operators.
#pragma once

#include "kernels/attention/tiled.hpp"
#include "kernels/tensor/cells.hpp"
#include "kernels/tensor/detection.hpp"
#include "kernels/tensor/map.hpp"
#include "kernels/tensor/optimizer.hpp"
#include "kernels/tensor/reduce.hpp"
#include "kernels/tensor/windows.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::tensor {

template <class T>
using KernelsOfAny = KernelList<Map<T>, Reduce<T>, Patches<T>>;
template <class T>
using KernelsOfReal = KernelList<CellStep<T>, CellGradient<T>, OptimizerStep<T>>;

using DetectionKernels = KernelList<MarkOverlaps<float>, MarkOverlaps<double>, SuppressBoxes,
                                    RoiAlign<float>, RoiAlign<double>>;
using AttentionKernels = KernelList<TiledAttention>;

using Kernels = decltype(AttentionKernels{} + DetectionKernels{} + KernelsOfAny<float>{} +
                         KernelsOfAny<double>{} + KernelsOfAny<i64>{} + KernelsOfReal<float>{} +
                         KernelsOfReal<double>{} + KernelList<Patches<u16>>{});

}  // namespace smalt::tensor
