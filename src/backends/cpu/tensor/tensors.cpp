// The CPU's tensor kernels: the portable ones, and tuned ones for what those do slowly.
#include "backends/cpu/linalg/tiled_gemm.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "backends/cpu/tensor/depthwise.hpp"
#include "backends/cpu/tensor/double_product.hpp"
#include "backends/cpu/tensor/fold_rows.hpp"
#include "backends/cpu/tensor/integer_product.hpp"
#include "backends/cpu/tensor/narrow.hpp"
#include "backends/cpu/tensor/normalization.hpp"
#include "backends/cpu/tensor/running_extreme.hpp"
#include "backends/cpu/tensor/search.hpp"
#include "backends/cpu/tensor/segments.hpp"
#include "backends/cpu/tensor/sort_rows.hpp"
#include "backends/cpu/tensor/special.hpp"
#include "backends/cpu/tensor/thin_product.hpp"
#include "backends/cpu/tensor/transposition.hpp"
#include "backends/cpu/tensor/words.hpp"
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
    if (launch_words(queue, expression)) return true;
    return type == DType::int64     ? launch_narrow(queue, expression)
           : type == DType::float32 ? launch_fixed_series<float>(queue, expression)
                                    : launch_fixed_series<double>(queue, expression);
  }

  bool fold(const Queue& queue, const tensor::Expression& expression, DType type, tensor::Fold fold,
            i64 divisor) override {
    return launch_fold_rows(queue, expression, type, fold, divisor);
  }

  bool normalize(const Queue& queue, const tensor::Normalization& task) override {
    return launch_normalize_rows(queue, task);
  }

  bool differentiate(const Queue& queue, const tensor::NormalizationGradients& task) override {
    return launch_differentiate_rows(queue, task);
  }

  bool walk_segments(const Queue& queue, const tensor::SegmentWalk& walk) override {
    launch_segments(queue, walk);
    return true;
  }

  bool sort_rows(const Queue& queue, const tensor::Tensor& origins,
                 const tensor::Tensor& rows) override {
    return launch_sort_rows(queue, origins, rows);
  }

  bool running_extreme(const Queue& queue, tensor::Fold fold, const tensor::Tensor& values,
                       const tensor::Tensor& places, const tensor::Tensor& x, int dim) override {
    launch_running_extreme(queue, fold, values, places, x, dim);
    return true;
  }

  bool search(const Queue& queue, const tensor::Tensor& counts, const tensor::Tensor& edges,
              const tensor::Tensor& values, bool passes_equal) override {
    return launch_search(queue, counts, edges, values, passes_equal);
  }

  bool multiply(const Queue& queue, const tensor::Product& product) override {
    const tensor::Tensor& result = product.result;
    if (result.dtype == DType::float64)
      return launch_thin_product<double>(queue, product) || launch_double_product(queue, product);
    if (result.dtype == DType::float32 && product.left.dtype == DType::float32 &&
        launch_thin_product<float>(queue, product))
      return true;
    if (!tensor::is_floating(result.dtype)) return launch_integer_product(queue, product);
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
                               KernelList<DepthwiseConvolution, DoubleProduct>{} + ThinProducts{} +
                               Transpositions{} + NarrowMaps{} + RowFolds{} + RowNormalizations{} +
                               IntegerProducts{} + SegmentWalks{} + RowSorts{} + SeriesMaps{} +
                               WordMaps{} + Searches{} + RunningExtremes{})>
    kKernels;
const backend::RegisterExtension<tensor::TunedTensors, CpuTensors> kExtension;

}  // namespace
}  // namespace smalt::cpu
