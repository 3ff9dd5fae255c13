// The optimizers that run other optimizers.
#include <algorithm>

#include "nn/optim/optimizer.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

using Kind = WrapperStep::Kind;

constexpr i64 kMostSteps = i64{1} << 40;

void copy(const Queue& queue, View<float> to, View<const float> from) {
  queue.copy(to.data(), from.data(), to.as<u8>().size());
}

// The weights that `optimizer` gives to inference, in the place of the trained ones.
Update as_seen_by_inference(const Optimizer& optimizer, Update update) {
  const View<const float> kept = optimizer.inference_weights();
  if (!kept.empty()) update.weights = {const_cast<float*>(kept.data()), kept.size()};
  return update;
}

class Nesting : public Optimizer {
 public:
  Nesting(const Config& config, const OptimizerScope& scope)
      : nested_(make_optimizer(config.member("nested"),
                               {scope.state, scope.name + ".nested", scope.segments})) {
    if (config.has("learning_rate") && !config.has("nested")) {
      config.reject("learning_rate", R"(it belongs in "nested", to the optimizer that steps)");
    }
    idle_if(true, nested_->why_idle());
  }

  float learning_rate() const override { return nested_->learning_rate(); }
  View<const float> inference_weights() const override { return nested_->inference_weights(); }
  void restart_from(const Queue& queue, View<const float> weights) const override {
    nested_->restart_from(queue, weights);
  }
  void mend(const Queue& queue, View<const float> weights) const override {
    nested_->mend(queue, weights);
  }

 protected:
  const Optimizer& nested() const { return *nested_; }

 private:
  std::unique_ptr<Optimizer> nested_;
};

class ExponentialDecay final : public Nesting {
 public:
  ExponentialDecay(const Config& config, const OptimizerScope& scope)
      : Nesting(config, scope),
        decay_{config.real("decay_base", 0.1F, kNotNegative),
               config.integer("decay_start", 10'000, 0, kMostSteps),
               config.integer("decay_interval", 10'000, 1, kMostSteps),
               config.integer("decay_end", 10'000'000, 0, kMostSteps)} {
    idle_if(decay_.base == 0 && decay_.start == 0, config.describe("decay_base"));
  }

  void step(Workspace& workspace, const Update& update) const override {
    Update decayed = update;
    Schedule::Decay& decay = decayed.schedule.decays[decayed.schedule.decay_count++];
    decay = decay_;
    decay.period = update.schedule.period;
    nested().step(workspace, decayed);
  }

 private:
  Schedule::Decay decay_;
};

class Wrapper final : public Nesting {
 public:
  Wrapper(const Config& config, const OptimizerScope& scope, Kind kind)
      : Nesting(config, scope), own_{.kind = kind} {
    constexpr i64 kLongest = 1 << 10;
    if (kind == Kind::moving_average) own_.blend = config.real("decay", 0.99F, kBelowOne);
    if (kind == Kind::batch) own_.length = config.integer("batch_size_multiplier", 16, 1, kLongest);
    if (kind == Kind::lookahead) {
      own_.blend = config.real("alpha", 0.5F, kFraction);
      own_.length = config.integer("n_steps", 16, 1, kMostSteps);
      idle_if(own_.blend == 0, config.describe("alpha"));
    }
    if (kind == Kind::window_average) {
      own_.length = config.integer("n_samples", 128, 1, kLongest);
      own_.history =
          scope.state.add<float>(scope.name + ".history", (own_.length + 1) * scope.size());
    }
    own_.kept = scope.state.add<float>(
        scope.name + (kind == Kind::batch ? ".gradient" : ".weights"), scope.size());
  }

  void step(Workspace& workspace, const Update& update) const override {
    const bool averages = own_.kind == Kind::moving_average || own_.kind == Kind::window_average;
    if (averages) nested().step(workspace, update);
    WrapperStep own = own_;
    own.update = own.kind == Kind::moving_average ? as_seen_by_inference(nested(), update) : update;
    workspace.launch_items(own, own.kept.size());
    if (averages) return;
    Update inner = update;
    if (own.kind == Kind::batch) {
      inner.gradient = own.kept;
      inner.zeros_from = own.kept.size();  // Earlier steps may have used more levels.
      inner.schedule.period *= own.length;
    }
    nested().step(workspace, inner);
  }

  View<const float> inference_weights() const override {
    return own_.kind == Kind::batch ? nested().inference_weights() : own_.kept;
  }

  void restart_from(const Queue& queue, View<const float> weights) const override {
    nested().restart_from(queue, weights);
    if (own_.kind != Kind::batch) start_at(queue, weights);
  }

  void mend(const Queue& queue, View<const float> weights) const override {
    nested().mend(queue, weights);
    // A window's sum speaks for its terms.
    const i64 sums = own_.history.empty() ? 0 : weights.size();
    if (all_finite(queue, own_.kept) &&
        all_finite(queue, own_.history.slice(own_.length * sums, sums))) {
      return;
    }
    own_.kind == Kind::batch ? clear(queue, own_.kept) : start_at(queue, weights);
  }

 private:
  void start_at(const Queue& queue, View<const float> weights) const {
    copy(queue, own_.kept, weights);
    if (own_.kind != Kind::window_average) return;
    WrapperStep fill = own_;
    fill.kind = Kind::fill_window;
    Workspace(queue).launch_items(fill, own_.kept.size(), own_.length);
  }

  WrapperStep own_;
};

// The parameters from `first`, renumbered from zero.
std::vector<Segment> clip(const std::vector<Segment>& segments, i64 first, i64 count) {
  std::vector<Segment> clipped;
  for (const Segment& segment : segments) {
    const i64 start = std::max(segment.first, first);
    const i64 end = std::min(segment.first + segment.count, first + count);
    if (start < end) clipped.push_back({start - first, end - start, segment.is_matrix});
  }
  return clipped;
}

// Parameters that no entry claims stay as they are.
class CompositeOptimizer final : public Optimizer {
 public:
  CompositeOptimizer(const Config& config, const OptimizerScope& scope) {
    i64 first = 0;
    bool trains = false;
    std::string reason;
    for (const Config& entry : config.list("nested")) {
      if (!entry.has("n_params_to_optimize")) {
        entry.reject("n_params_to_optimize", concat("say how many parameters it trains, of the ",
                                                    scope.size() - first, " that are left"));
      }
      const i64 count = entry.integer("n_params_to_optimize", 0, 0, scope.size() - first);
      const OptimizerScope own{scope.state, concat(scope.name, ".nested.", parts_.size()),
                               clip(scope.segments, first, count)};
      parts_.push_back({make_optimizer(entry, own), first, count});
      first += count;
      reason =
          count == 0 ? entry.describe("n_params_to_optimize") : parts_.back().optimizer->why_idle();
      trains |= reason.empty();
    }
    idle_if(!trains, reason);
    if (std::ranges::any_of(parts_, [](const Part& part) {
          return !part.optimizer->inference_weights().empty();
        })) {
      gathered_ = scope.state.add<float>(scope.name + ".weights", scope.size());
    }
  }

  void step(Workspace& workspace, const Update& update) const override {
    for (const Part& part : parts_) {
      const Update own = slice(update, part.first, part.count);
      part.optimizer->step(workspace, own);
      if (gathered_.empty()) continue;
      workspace.launch_items(WrapperStep{Kind::copy, as_seen_by_inference(*part.optimizer, own),
                                         gathered_.slice(part.first, part.count)},
                             part.count);
    }
  }

  float learning_rate() const override {
    for (const Part& part : parts_) {
      if (const float rate = part.optimizer->learning_rate(); rate > 0) return rate;
    }
    return 0;
  }

  View<const float> inference_weights() const override { return gathered_; }

  void restart_from(const Queue& queue, View<const float> weights) const override {
    copy(queue, gathered_, weights);
    for (const Part& part : parts_) {
      part.optimizer->restart_from(queue, weights.slice(part.first, part.count));
    }
  }

  void mend(const Queue& queue, View<const float> weights) const override {
    if (!all_finite(queue, gathered_)) copy(queue, gathered_, weights);
    for (const Part& part : parts_) {
      part.optimizer->mend(queue, weights.slice(part.first, part.count));
    }
  }

 private:
  struct Part {
    std::unique_ptr<Optimizer> optimizer;
    i64 first;
    i64 count;
  };

  std::vector<Part> parts_;
  View<float> gathered_;
};

// A schedule holds one decay for each level of nesting, and its period cannot overflow.
void check_depth(const Config& config, std::string_view name) {
  int depth = 0;
  for (auto at = name.find("nested"); at != name.npos; at = name.find("nested", at + 1)) ++depth;
  if (depth >= Schedule::kMaxDecays) {
    config.reject("otype", concat("optimizers nest at most ", Schedule::kMaxDecays, " deep"));
  }
}

}  // namespace

std::unique_ptr<Optimizer> make_decay(const Config& config, const OptimizerScope& scope) {
  check_depth(config, scope.name);
  return std::make_unique<ExponentialDecay>(config, scope);
}

std::unique_ptr<Optimizer> make_wrapper(const Config& config, const OptimizerScope& scope,
                                        Kind kind) {
  check_depth(config, scope.name);
  return std::make_unique<Wrapper>(config, scope, kind);
}

std::unique_ptr<Optimizer> make_composite(const Config& config, const OptimizerScope& scope) {
  check_depth(config, scope.name);
  return std::make_unique<CompositeOptimizer>(config, scope);
}

}  // namespace smalt::nn
