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
    decltype(GridKernels<Order>{} +
             KernelList<Activate<Order>, ApplySlopes<Order>, Combine<Order>,
                        Encode<ScalarFeatures, Order>, EncodeBackward<ScalarFeatures, Order>,
                        Encode<HarmonicFeatures, Order>,
                        EncodeBackward<HarmonicFeatures, Order>>{});

// Nearly every grid has two or three dimensions and two features.
using Kernels =
    decltype(JetKernels<0>{} + JetKernels<1>{} + JetKernels<2>{} + GridKernels<0, 2, 2>{} +
             GridKernels<0, 3, 2>{} +
             KernelList<RedoInFloat32, MapColumns, FillInOverflow, ScaleHiddenLayers, SpoilRows,
                        EvaluateLoss, AddFixedPointSums, SumPartials, FinishStep, SgdStep, AdamStep,
                        SumSquares, NovogradStep, WrapperStep, SetWord, WeighLoss, MaskLevels>{});

}  // namespace smalt::nn
