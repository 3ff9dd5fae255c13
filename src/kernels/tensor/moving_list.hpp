// The portable kernels that index, order, resample and draw.
#pragma once

#include "kernels/tensor/bags.hpp"
#include "kernels/tensor/ctc.hpp"
#include "kernels/tensor/distances.hpp"
#include "kernels/tensor/grid_sample.hpp"
#include "kernels/tensor/indexed.hpp"
#include "kernels/tensor/move.hpp"
#include "kernels/tensor/nll.hpp"
#include "kernels/tensor/order.hpp"
#include "kernels/tensor/pad.hpp"
#include "kernels/tensor/pool.hpp"
#include "kernels/tensor/random.hpp"
#include "kernels/tensor/sort.hpp"
#include "kernels/tensor/unscale.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::tensor {

template <class T>
using MovingKernelsOfAny = KernelList<Indexed<T>, Scan<T>, FindFirst<T>, Search<T>, Random<T>,
                                      MaxPool<T>, Pad<T>, Resample<T>>;
template <class T>
using MovingKernelsOfReal = KernelList<Tabulate<T>, GridSample<T>, Bags<T>, Distances<T>,
                                       NllLoss<T>, CtcPaths<T>, Unscale<T>>;
template <class Key>
using SortingKernels = KernelList<SortParts<Key>, SortByDigits<Key>, Merge<Key>, Select<Key>>;

using MovingKernels =
    decltype(MovingKernelsOfAny<float>{} + MovingKernelsOfAny<double>{} +
             MovingKernelsOfAny<i64>{} + MovingKernelsOfReal<float>{} +
             MovingKernelsOfReal<double>{} + SortingKernels<u32>{} + SortingKernels<u64>{} +
             KernelList<Move<u8>, Move<u16>, Move<u32>, Move<u64>>{} +
             KernelList<Indexed<u8>, Indexed<u16>, Random<u8>, MarkStream, Compact, Require>{});

}  // namespace smalt::tensor
