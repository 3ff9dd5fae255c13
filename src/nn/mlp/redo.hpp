// Launching the float32 pass that follows fused float16 kernels.
#pragma once

#include <algorithm>

#include "kernels/nn/mlp_float32.hpp"
#include "smalt/backend/workspace.hpp"

namespace smalt::nn {

// The kernel decides whether there is work, so the host waits for nothing. The scratchpad must hold
// Float32Mlp::row_bytes.
inline void redo_strays(const Workspace& workspace, const RedoInFloat32& kernel, i64 groups) {
  const i64 row_bytes = Float32Mlp::row_bytes(kernel.shape, kernel.pass.target.data != nullptr);
  const i64 bytes =
      std::min(row_bytes * (Float32Mlp::kTileRows + 1), workspace.device().scratchpad_bytes);
  workspace.queue().launch(kernel, {.groups = groups, .scratch_bytes = bytes});
}

}  // namespace smalt::nn
