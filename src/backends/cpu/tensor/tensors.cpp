// The CPU's tensor kernels: the portable ones, and tuned ones for what those do slowly.
#include "backends/cpu/linalg/tiled_gemm.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "backends/cpu/tensor/depthwise.hpp"
#include "backends/cpu/tensor/double_product.hpp"
#include "backends/cpu/tensor/fold_rows.hpp"
#include "backends/cpu/tensor/narrow.hpp"
#include "backends/cpu/tensor/transposition.hpp"
#include "kernels/tensor/list.hpp"
#include "smalt/backend/tuned_tensors.hpp"

namespace smalt::cpu {
namespace {

Matrices matrices_of(const tensor::Tensor& batch) {
  return {
      {batch.data, batch.sizes[1], batch.sizes[2], batch.strides[1], batch.strides[2], batch.dtype},
      batch.strides[0]};
}

class CpuTensors final : public tensor::TunedTensors {
 public:
  bool move(const Queue& queue, const tensor::Walk& walk) override {
    return launch_transposition(queue, walk);
  }

  bool map(const Queue& queue, const tensor::Expression& expression, DType type) override {
    return type == DType::int64 && launch_narrow(queue, expression);
  }

  bool fold(const Queue& queue, const tensor::Expression& expression, DType type, tensor::Fold fold,
            i64 divisor) override {
    return launch_fold_rows(queue, expression, type, fold, divisor);
  }

  bool multiply(const Queue& queue, const tensor::Product& product) override {
    const tensor::Tensor& result = product.result;
    if (result.dtype == DType::float64) return launch_double_product(queue, product);
    if (tensor::compute_type(result.dtype) != DType::float32) return false;
    TiledProduct kernel{.result = matrices_of(result),
                        .left = matrices_of(product.left),
                        .right = matrices_of(product.right),
                        .addend = product.addend ? matrices_of(*product.addend) : Matrices{},
                        .batch = result.sizes[0],
                        .alpha = static_cast<float>(product.alpha),
                        .beta = static_cast<float>(product.beta),
                        .precision = product.allows_tf32 && product.precision == DType::float32
                                         ? DType::float16
                                         : product.precision};
    kernel.launch(queue);
    return true;
  }

  bool multiply_into_float32(const Queue& queue, const tensor::Product& product) override {
    return multiply(queue, product);
  }

  bool convolve_depthwise(const Queue& queue, const tensor::Convolution& convolution,
                          const std::optional<tensor::Tensor>& bias) override {
    return launch_depthwise(queue, convolution, bias);
  }
};

const RegisterKernels<decltype(tensor::Kernels{} +
                               KernelList<DepthwiseConvolution, DoubleProduct>{} +
                               Transpositions{} + NarrowMaps{} + RowFolds{})>
    kKernels;
const backend::RegisterExtension<tensor::TunedTensors, CpuTensors> kExtension;

}  // namespace
}  // namespace smalt::cpu
