// An MLP whose weights stream through the chip, since they do not fit on it.
#pragma once

#include "backends/cuda/mlp/jets/launcher.hpp"
#include "backends/cuda/mlp/wide/pass.hpp"

namespace smalt::cuda {

class WideMlp final : public nn::StreamedMlp {
 public:
  WideMlp(const Gpu& gpu, const nn::MlpShape& shape, i64 memory_bytes);

  bool serves(nn::JetForm form) const override;
  i64 most_rows(int components) const override;
  i64 tape_bytes(i64 rows, int segment) const override;
  void forward(nn::Workspace& workspace, const nn::JetPass& pass, Tape tape) override;
  nn::Partials backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients,
                        Tape tape) override;

 private:
  void run(nn::Workspace& workspace, const nn::JetPass& pass, WidePass::Options options);
  int partial_count(const nn::JetPass& pass) const;

  WidePlan plan_;
  i64 memory_bytes_;
  // A float16 pass that has strayed is done again over jets, or if no tile fits there, in float32.
  JetLauncher jets_;
  std::optional<WidePlan> in_float32_;
};

}  // namespace smalt::cuda
