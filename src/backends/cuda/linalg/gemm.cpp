// Launches the TF32 GEMM.
#include "backends/cuda/linalg/gemm.hpp"

#include "backends/cuda/runtime/gpu.hpp"
#include "backends/cuda/runtime/memo.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_gemm.hpp"

namespace smalt::cuda {

KernelSource gemm_source(bool left_k_major, bool right_k_major, bool split) {
  return {
      .name = "linalg::Gemm",
      .variant = split ? "split tf32" : "tf32",
      .type = concat("smalt::cuda::Tf32Gemm<", left_k_major, ", ", right_k_major, ", ", split, ">"),
      .source = "#include \"backends/cuda/linalg/gemm.cuh\"\n",
      .group_size = kGemmBlockSize,
      .groups_per_unit = split ? 1 : 2};
}

namespace {

class CudaGemm final : public linalg::TunedGemm {
 public:
  bool multiply(const Queue& queue, const linalg::Gemm& product, DType precision) override {
    constexpr i64 kTile = 128;
    constexpr i64 kSharedBytes = 4 * kTile * 20 * sizeof(float);
    const bool split = precision == DType::float32;
    if (split && product.infinities_matter) return false;  // Their remainders would be NaN.
    if (Gpu::of(queue.device().info()).capability < 80) return false;
    const bool left = product.left.column_stride == 1;
    const bool right = product.right.row_stride == 1;
    const Kernel* kernel = gemms_.get(
        {left, right, split}, [&] { return &shared_kernel(gemm_source(left, right, split)); });
    const i64 tiles =
        ceil_div(product.result.rows, kTile) * ceil_div(product.result.columns, kTile);
    queue.launch(*kernel, product, {tiles * product.splits, kGemmBlockSize, kSharedBytes});
    return true;
  }

 private:
  Memo<std::array<bool, 3>, const Kernel*> gemms_;
};

const backend::RegisterExtension<linalg::TunedGemm, CudaGemm> kGemm;

}  // namespace
}  // namespace smalt::cuda
