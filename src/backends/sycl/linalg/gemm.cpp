// Launches the GEMM on matrix units.
#include "backends/sycl/linalg/gemm.hpp"

#include "backends/sycl/linalg/matrix_unit.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_gemm.hpp"

namespace smalt::intel {
namespace {

class SyclGemm final : public linalg::TunedGemm {
 public:
  bool multiply(const Queue& queue, const linalg::Gemm& product, DType precision) override {
    if (precision == DType::float32) return false;
    const MatrixUnit unit = MatrixUnit::of(queue.device());
    // Without XMX, three products are slower than one. The CPU device is there to test them.
    if (!unit.xmx && queue.device().info().kind == DeviceKind::gpu) return false;
    const GemmArguments arguments{product};
    queue.launch(unit.kernel<SplitGemm>(), arguments,
                 {arguments.tasks(), GemmArguments::kGroupSize, GemmArguments::kScratchBytes});
    return true;
  }
};

const backend::RegisterExtension<linalg::TunedGemm, SyclGemm> kGemm;

}  // namespace
}  // namespace smalt::intel
