// Launches the kernel over jets for one MLP.
#pragma once

#include <tuple>

#include "backends/cuda/mlp/jets/planner.hpp"
#include "backends/cuda/runtime/memo.hpp"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cuda {

class JetLauncher final : public nn::FusedJets {
 public:
  JetLauncher(const Gpu& gpu, const nn::MlpShape& shape) : gpu_(gpu), shape_(shape) {}

  bool serves(nn::JetForm form, nn::Loss loss) override { return fits(form, loss); }
  void forward(nn::Workspace& workspace, const nn::JetPass& pass) override;
  nn::Partials backward(nn::Workspace& workspace, nn::JetPass pass, bool sum_gradients) override;

  bool fits(nn::JetForm form, nn::Loss loss = nn::Loss::external) const;
  // Follows a float16 pass, and does it again in float32's range if any word of `strayed` is set.
  // The pass has so many partial sums, which may be none.
  void redo(nn::Workspace& workspace, JetArguments arguments, bool backward, int partials);

 private:
  // A plan, and what is too slow to work out from it for each launch.
  struct Planned {
    const Kernel* kernel = nullptr;
    JetPlan plan;
    LayerOffsets totals;
  };
  using Key = std::tuple<int, int, bool, int, u32, u32, u32, bool, nn::Loss, bool, bool>;

  // Adds the pass's form and types to the request.
  Planned plan_for(const nn::JetPass& pass, JetPlan request);
  int blocks_each(const Planned& planned, const nn::JetPass& pass) const;
  static void launch(nn::Workspace& workspace, const Planned& planned, JetArguments arguments,
                     int blocks_each);

  Gpu gpu_;
  nn::MlpShape shape_;
  Memo<Key, Planned> plans_;
  mutable Memo<std::pair<int, nn::Loss>, bool> fits_;
};

}  // namespace smalt::cuda
