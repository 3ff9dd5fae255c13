// The portable kernels for complex numbers, Fourier transforms and factorisations.
#pragma once

#include "kernels/tensor/complex_map.hpp"
#include "kernels/tensor/factoring/jacobi.hpp"
#include "kernels/tensor/factoring/triangular.hpp"
#include "kernels/tensor/fourier.hpp"
#include "smalt/kernel/list.hpp"

namespace smalt::tensor {

template <class Number>
using FactoringKernels = KernelList<Eliminate<Number>, Substitute<Number>, Triangularise<Number>,
                                    Reflect<Number>, Diagonalise<Number>, SingularValues<Number>>;
template <class T>
using ScientificKernelsOf = decltype(FactoringKernels<T>{} + FactoringKernels<Complex<T>>{} +
                                     KernelList<ComplexMap<T>, Fourier<T>>{});

using ScientificKernels =
    decltype(ScientificKernelsOf<float>{} + ScientificKernelsOf<double>{} + KernelList<SwapRows>{});

}  // namespace smalt::tensor
