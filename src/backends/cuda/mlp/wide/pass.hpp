// The launches of one pass through a wide MLP.
#pragma once

#include "backends/cuda/mlp/wide/layout.hpp"
#include "backends/cuda/runtime/memo.hpp"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cuda {

// What all the passes of one MLP in one precision share.
class WidePlan {
 public:
  WidePlan(const Gpu& target, const nn::MlpShape& mlp);

  const Kernel& chain(std::span<const ChainRun> runs);

  Gpu gpu;
  nn::MlpShape shape;
  WideKernels kernels;
  WideLayout layout;
  const Kernel& pack_weights;
  const Kernel& pack_inputs;
  const Kernel& pack_seeds;
  const Kernel& pack_scales;
  const Kernel& gradient;

 private:
  Memo<std::vector<int>, const Kernel*> chains_;
};

class WidePass {
 public:
  struct Options {
    bool backward = false;
    int partials = 0;  // If any, the pass has that many.
    Tape tape;
    Redo redo;
  };

  // Lays out the arrays, which last as long as the workspace.
  WidePass(WidePlan& plan, nn::Workspace& workspace, const nn::JetPass& pass,
           const Options& options);

  void launch();
  const RangeReport* report() const { return arrays_.report; }

 private:
  struct Gemm {
    ChainRun run;
    ChainStep step;
    int column_tiles = 1;
    bool accumulates = false;

    bool starts_chain() const { return run.held == 0; }
  };

  int last() const { return shape_.hidden_layers; }
  bool activates_outputs() const { return shape_.output_activation != nn::Activation::none; }
  void lay_out(BlockParts& memory);
  TiledArray operands(const Sweep& sweep, int layer) const;
  Matrix last_sums(const Sweep& sweep) const;
  CrossTerms cross_terms(int component, bool backward) const;

  void pack_weights() const;
  void pack_inputs() const;
  void pack_seeds(int index, PackSeedsArguments arguments) const;
  void sweep_forward(int component);
  void activate_outputs() const;
  void sweep_backward(int component);
  void sum_gradients() const;

  Gemm& add(ChainRun run, const WeightsToPack& weights, TiledArray source, bool follows);
  void add_hidden(ChainRun run, const WeightsToPack& weights, const Sweep& sweep, int from, int to);
  void launch_chains(ChainArguments& arguments);

  WidePlan& plan_;
  const nn::MlpShape& shape_;
  const WideLayout& layout_;
  const nn::Workspace& workspace_;
  const nn::JetPass& pass_;
  Options options_;
  int components_;
  i64 rows_;  // Padded.

  SweepArrays arrays_;
  const RangeReport* earlier_report_ = nullptr;  // If so, the weights are packed already.
  u8* spares_[2] = {};  // For results that only pass from one launch to the next.
  nn::Components last_deltas_;
  float* scale_products_ = nullptr;

  std::vector<Gemm> gemms_;  // The current sweep's.
  int chain_length_ = 0;
};

}  // namespace smalt::cuda
