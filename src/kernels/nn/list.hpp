// The networks' portable kernels.
#pragma once

#include "kernels/nn/elementwise.hpp"
#include "kernels/nn/encodings.hpp"
#include "kernels/nn/grid.hpp"
#include "kernels/nn/mlp_float32.hpp"
#include "kernels/nn/optimizers.hpp"
#include "kernels/nn/steering.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::nn {

template <int Order, int Dims = 0, int Features = 0>
using GridKernels =
    KernelList<GridForward<Order, Dims, Features>, GridInputGradient<Order, Dims, Features>,
               GridScatter<Order, Dims, Features>>;

template <int Order>
using JetKernels =
    KernelList<Activate<Order>, ApplySlopes<Order>, Combine<Order>, Encode<ScalarFeatures, Order>,
               EncodeBackward<ScalarFeatures, Order>, Encode<HarmonicFeatures, Order>,
               EncodeBackward<HarmonicFeatures, Order>>;

// Those that a CPU's tuned kernels replace. Nearly every grid has two or three dimensions and two
// features.
using ReplacedKernels =
    decltype(GridKernels<0>{} + GridKernels<1>{} + GridKernels<2>{} + GridKernels<0, 2, 2>{} +
             GridKernels<0, 3, 2>{} + KernelList<RedoInFloat32>{});

using UsualKernels =
    decltype(JetKernels<0>{} + JetKernels<1>{} + JetKernels<2>{} +
             KernelList<MapColumns, FillInOverflow, ScaleHiddenLayers, SpoilRows, EvaluateLoss,
                        AddFixedPointSums, SumPartials, FinishStep, SgdStep, AdamStep, SumSquares,
                        NovogradStep, WrapperStep, SetWord, WeighLoss, MaskLevels>{});

using Kernels = decltype(ReplacedKernels{} + UsualKernels{});

}  // namespace smalt::nn
