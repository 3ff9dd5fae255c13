// Launches the CPU's blocked GEMM.
#include "backends/cpu/linalg/tiled_gemm.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_gemm.hpp"

namespace smalt::cpu {
namespace {

class CpuGemm final : public linalg::TunedGemm {
 public:
  // The splits of full depth are one batch, and a shorter last one is another.
  bool multiply(const Queue& queue, const linalg::Gemm& product, DType precision) override {
    const i64 depth = product.left.columns;
    if (depth == 0 || product.result.extent() == 0 || (product.splits > 1 && !product.accumulate))
      return false;
    for (i64 done = 0; done < depth;) {
      const i64 part = min(product.split_depth(), depth - done);
      const Matrices result{product.result_of(done / product.split_depth()), product.split_stride};
      const TiledProduct kernel{
          .result = result,
          .left = {product.left.column_range(done, part), part * product.left.column_stride},
          .right = {product.right.row_range(done, part), part * product.right.row_stride},
          .addend = product.accumulate ? result : Matrices{},
          .batch = (depth - done) / part,
          .precision = precision == DType::float32 ? precision : DType::float16,
          .rows_are_a_batch = true};
      kernel.launch(queue);
      done += kernel.batch * part;
    }
    return true;
  }
};

const backend::RegisterExtension<linalg::TunedGemm, CpuGemm> kGemm;

}  // namespace
}  // namespace smalt::cpu
