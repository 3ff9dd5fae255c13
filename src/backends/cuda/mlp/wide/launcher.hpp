// A 16-bit MLP whose weights stream through the chip, since they do not fit on it.
#pragma once

#include <vector>

#include "backends/cuda/mlp/jets/launcher.hpp"
#include "backends/cuda/mlp/wide/kernels.hpp"

namespace smalt::cuda {

class WideMlp final : public nn::FusedMlp {
 public:
  // Whether this is the fastest way to run the shape on the GPU.
  static bool suits(const Gpu& gpu, const nn::MlpShape& shape);

  WideMlp(const Gpu& gpu, const nn::MlpShape& shape);

  bool forward(nn::Workspace& workspace, const nn::MlpPass& pass) override;
  std::optional<nn::Partials> backward(nn::Workspace& workspace, nn::MlpPass pass,
                                       bool sum_gradients) override;

 private:
  class Pass;

  bool may_stray() const { return shape_.precision == DType::float16; }
  int partial_count(i64 rows) const;

  Gpu gpu_;
  nn::MlpShape shape_;
  WideKernels kernels_;
  const Kernel& pack_weights_;
  const Kernel& pack_inputs_;
  const Kernel& pack_deltas_;
  Memo<std::vector<int>, const Kernel*> chains_;
  Memo<int, const Kernel*> gradients_;
  JetLauncher redo_;
};

}  // namespace smalt::cuda
