#include "linalg/gemm.hpp"

#include <algorithm>

#include "smalt/backend/tuned_gemm.hpp"

namespace smalt::linalg {

void multiply(const Queue& queue, const Gemm& product, DType precision) {
  auto* const tuned = queue.device().tuned<TunedGemm>();
  if (tuned != nullptr && tuned->multiply(queue, product, precision)) return;
  const DeviceInfo& device = queue.device().info();
  LaunchShape launch{.scratch_bytes =
                         std::min(PortableGemm::kScratchBytes, device.scratchpad_bytes)};
  const i64 tile = device.max_group_size == 1 ? PortableGemm::kPatch : 64;
  launch.groups =
      product.splits * ceil_div(product.result.rows, tile) * ceil_div(product.result.columns, tile);
  queue.launch(PortableGemm{product}, launch);
}

}  // namespace smalt::linalg
