// Launches the GEMM on matrix units, for networks and for tensors. A convolution comes here as a
// product with its image's patches.
#include "backends/sycl/linalg/gemm.hpp"

#include "backends/sycl/linalg/matrix_unit.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_gemm.hpp"
#include "smalt/backend/tuned_tensors.hpp"

namespace smalt::intel {
namespace {

void launch_gemm(const Queue& queue, MatrixUnit unit, const GemmArguments& arguments) {
  constexpr i64 kMostGroups = 1 << 20;
  queue.launch(unit.kernel<TileGemm>(), arguments,
               {std::min(arguments.tasks(), kMostGroups), Block::group_size(arguments.split),
                Block::scratch_bytes(arguments.split)});
}

class SyclGemm final : public linalg::TunedGemm {
 public:
  // The parts of an infinity would make NaN.
  bool multiply(const Queue& queue, const linalg::Gemm& product, DType precision) override {
    if (precision == DType::float32 || product.infinities_matter) return false;
    const auto unit = MatrixUnit::if_repaid(queue.device());
    if (!unit) return false;
    const Matrices result{product.result, 0, product.split_stride};
    launch_gemm(queue, *unit,
                {.left = {product.left},
                 .right = {product.right},
                 .result = result,
                 .addend = product.accumulate ? result : Matrices{},
                 .split = Split::with_digits_of(precision),
                 .splits = product.splits});
    return true;
  }
};

class SyclTensors final : public tensor::TunedTensors {
 public:
  bool multiplies(Device device, DType dtype) const override {
    return (dtype == DType::float16 || dtype == DType::bfloat16) && MatrixUnit::if_repaid(device);
  }

  bool multiply(const Queue& queue, const tensor::Product& product) override {
    constexpr i64 kWorthABlock = 1 << 12;  // Multiplications.
    const tensor::Tensor& result = product.result;
    const DType precision = result.dtype == DType::float32 ? product.precision : result.dtype;
    if (product.left.sizes.product(1) * result.sizes[2] < kWorthABlock ||
        !multiplies(queue.device(), precision)) {
      return false;
    }
    const MatrixUnit unit = MatrixUnit::of(queue.device());
    GemmArguments arguments{.left = matrices_of(product.left),
                            .right = matrices_of(product.right),
                            .result = matrices_of(result),
                            .addend = product.addend ? matrices_of(*product.addend) : Matrices{},
                            .split = {precision, 1},
                            .batch = result.sizes[0],
                            .alpha = static_cast<float>(product.alpha),
                            .beta = static_cast<float>(product.beta)};
    if (!product.addend) arguments.splits = count_splits(queue.device().info(), arguments);
    if (arguments.splits == 1) {
      launch_gemm(queue, unit, arguments);
      return true;
    }
    tensor::Dims sizes = result.sizes;
    sizes.insert(0, arguments.splits);
    const auto parts = tensor::Tensor::empty(queue, DType::float32, sizes);
    arguments.result = matrices_of(parts.selected(0, 0));
    arguments.result.inner_stride = parts.strides[0];
    launch_gemm(queue, unit, arguments);
    tensor::reduce(queue, tensor::Fold::sum, result.with_unit(0), parts);
    return true;
  }

 private:
  static Matrices matrices_of(const tensor::Tensor& x) {
    return {{x.data, x.sizes[1], x.sizes[2], x.strides[1], x.strides[2], x.dtype}, x.strides[0]};
  }

  // A weight's gradient has few blocks and a long sum, which alone would leave most cores idle.
  static i64 count_splits(const DeviceInfo& device, const GemmArguments& whole) {
    constexpr i64 kGroupsPerCore = 4;
    constexpr i64 kLeastDepth = 512;
    return std::max<i64>(std::min(device.compute_units * kGroupsPerCore / whole.tasks(),
                                  whole.left.first.columns / kLeastDepth),
                         1);
  }
};

const backend::RegisterExtension<linalg::TunedGemm, SyclGemm> kGemm;
const backend::RegisterExtension<tensor::TunedTensors, SyclTensors> kTensors;

}  // namespace
}  // namespace smalt::intel
