// Launching a float32 matrix product.
#pragma once

#include <algorithm>

#include "smalt/backend/tuned_networks.hpp"

namespace smalt::nn {

// `tuned` may be null. See TunedNetworks::multiply for `precision`.
inline void multiply(Workspace& workspace, TunedNetworks* tuned, const Product& product,
                     DType precision) {
  if (tuned != nullptr && tuned->multiply(workspace, product, precision)) return;
  const DeviceInfo& device = workspace.device();
  LaunchShape launch{.scratch_bytes = std::min(MatMul::kScratchBytes, device.scratchpad_bytes)};
  const i64 tile = device.max_group_size == 1 ? MatMul::kPatch : 64;
  launch.groups =
      product.splits * ceil_div(product.result.rows, tile) * ceil_div(product.result.columns, tile);
  workspace.queue().launch(MatMul{product}, launch);
}

}  // namespace smalt::nn
