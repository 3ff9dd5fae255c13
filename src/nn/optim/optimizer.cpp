// The optimizers that change the weights themselves.
#include "nn/optim/optimizer.hpp"

#include <algorithm>
#include <cmath>

namespace smalt::nn {
namespace {

float read_learning_rate(const Config& config) {
  return config.real("learning_rate", 1e-3F, kNotNegative);
}

WeightDecay read_decay(const Config& config) {
  return {config.real("relative_decay", 0), config.real("absolute_decay", 0)};
}

// Zero means none.
float read_limit(const Config& config, const char* key, float highest) {
  const float limit = config.real(key, 0, kNotNegative);
  return limit == 0 ? highest : std::min(limit, highest);
}

// The square of a gradient below the floor underflows, so its root cannot stand alone as a divisor.
float read_epsilon(const Config& config) {
  constexpr float kFloor = 0x1p-63F;
  return std::max(config.real("epsilon", 1e-8F, kNotNegative), kFloor);
}

// The host looks at state in pieces of this many values.
constexpr i64 kPiece = 1 << 18;

template <class T>
std::vector<Plain<T>> download_piece(const Queue& queue, View<T> values, i64 first) {
  std::vector<Plain<T>> piece(std::min(kPiece, values.size() - first));
  queue.download(piece.data(), values.data() + first, std::ssize(piece) * i64{sizeof(T)});
  return piece;
}

template <class T>
void upload_piece(const Queue& queue, View<T> values, i64 first, const std::vector<T>& piece) {
  queue.upload(values.data() + first, piece.data(), std::ssize(piece) * i64{sizeof(T)});
}

class Sgd final : public Optimizer {
 public:
  explicit Sgd(const Config& config)
      : learning_rate_(read_learning_rate(config)), l2_(config.real("l2_reg", 1e-8F)) {
    idle_if(learning_rate_ == 0, config.describe("learning_rate"));
  }

  float learning_rate() const override { return learning_rate_; }

  void step(Workspace& workspace, const Update& update) const override {
    workspace.launch_items(SgdStep{update, learning_rate_, l2_}, update.weights.size(), 1);
  }

 private:
  float learning_rate_;
  float l2_;
};

class Adam final : public Optimizer {
 public:
  Adam(const Config& config, const OptimizerScope& scope)
      : first_moments_(scope.state.add<float>(scope.name + ".first_moments", scope.size())),
        second_moments_(scope.state.add<float>(scope.name + ".second_moments", scope.size())),
        counts_(scope.state.add<u32>(scope.name + ".param_steps", scope.size())),
        learning_rate_(read_learning_rate(config)) {
    AdamStep matrices{
        .learning_rate = learning_rate_,
        .rate_multiplier = 1,
        .beta1 = config.real("beta1", 0.9F, kBelowOne),
        .beta2 = config.real("beta2", 0.999F, kBelowOne),
        .epsilon = read_epsilon(config),
        .l2 = config.real("l2_reg", 1e-8F),
        .decay = read_decay(config),
        .gradient_limit = read_limit(config, "gradient_clipping_magnitude", kHugeGradient),
        .weight_limit = read_limit(config, "clipping_magnitude", kLargestFloat),
        .adabound = config.flag("adabound", false)};
    matrices.log_beta1 = std::log(matrices.beta1);
    matrices.log_beta2 = std::log(matrices.beta2);
    AdamStep others = matrices;
    others.rate_multiplier = config.real("non_matrix_learning_rate_factor", 1, kNotNegative);
    others.l2 = config.real("non_matrix_l2_reg", 0);
    others.skip_zero_gradients = config.flag("skip_zero_grad_non_matrix_params", true);
    const bool train_matrices = config.flag("optimize_matrix_params", true);
    const bool train_others = config.flag("optimize_non_matrix_params", true);

    i64 matrix_count = 0;
    for (const Segment& segment : scope.segments)
      matrix_count += segment.is_matrix ? segment.count : 0;
    const auto add = [&](AdamStep step, i64 start, i64 count) {
      step.first_moments = first_moments_.slice(start, count);
      step.second_moments = second_moments_.slice(start, count);
      step.counts = counts_.slice(start, count);
      parts_.emplace_back(start, step);
    };
    if (train_matrices) add(matrices, 0, matrix_count);
    if (train_others) add(others, matrix_count, scope.size() - matrix_count);

    const bool idle = std::ranges::none_of(parts_, [](const auto& part) {
      const AdamStep& step = part.second;
      return !step.counts.empty() &&
             (step.learning_rate * step.rate_multiplier > 0 || step.adabound);
    });
    idle_if(idle, config.describe(matrices.learning_rate == 0           ? "learning_rate"
                                  : matrix_count > 0 && !train_matrices ? "optimize_matrix_params"
                                  : !train_others ? "optimize_non_matrix_params"
                                                  : "non_matrix_learning_rate_factor"));
  }

  float learning_rate() const override { return learning_rate_; }

  // A parameter's three values go together: a huge mean without its square would wreck the weight.
  void mend(const Queue& queue, View<const float> /*weights*/) const override {
    for (i64 first = 0; first < counts_.size(); first += kPiece) {
      std::vector<float> means = download_piece(queue, first_moments_, first);
      std::vector<float> squares = download_piece(queue, second_moments_, first);
      std::vector<u32> counts;
      for (std::size_t i = 0; i < means.size(); ++i) {
        if (std::isfinite(means[i]) && std::isfinite(squares[i]) && squares[i] >= 0) continue;
        if (counts.empty()) counts = download_piece(queue, counts_, first);
        means[i] = squares[i] = 0;
        counts[i] = 0;
      }
      if (counts.empty()) continue;
      upload_piece(queue, first_moments_, first, means);
      upload_piece(queue, second_moments_, first, squares);
      upload_piece(queue, counts_, first, counts);
    }
  }

  void step(Workspace& workspace, const Update& update) const override {
    for (auto [first, step] : parts_) {
      step.update = slice(update, first, step.counts.size());
      if (step.skip_zero_gradients) step.update = slice(step.update, 0, step.update.zeros_from);
      workspace.launch_items(step, step.update.weights.size());
    }
  }

 private:
  View<float> first_moments_;
  View<float> second_moments_;
  View<u32> counts_;
  float learning_rate_;
  std::vector<std::pair<i64, AdamStep>> parts_;
};

// An encoding's parameters count as one more matrix.
class Novograd final : public Optimizer {
 public:
  Novograd(const Config& config, const OptimizerScope& scope)
      : segments_(scope.segments),
        all_{.first_moments = scope.state.add<float>(scope.name + ".first_moments", scope.size()),
             .second_moment =
                 scope.state.add<float>(scope.name + ".second_moments", 2 * std::ssize(segments_)),
             .learning_rate = read_learning_rate(config),
             .beta1 = config.real("beta1", 0.9F, kBelowOne),
             .beta2 = config.real("beta2", 0.999F, kBelowOne),
             .epsilon = read_epsilon(config),
             .decay = read_decay(config)} {
    idle_if(all_.learning_rate == 0, config.describe("learning_rate"));
  }

  float learning_rate() const override { return all_.learning_rate; }

  void mend(const Queue& queue, View<const float> /*weights*/) const override {
    for (const View<float> moments : {all_.first_moments, all_.second_moment}) {
      if (!all_finite(queue, moments)) clear(queue, moments);
    }
  }

  void step(Workspace& workspace, const Update& update) const override {
    constexpr i64 kValuesPerSum = 1 << 14;
    constexpr i64 kMostSums = 128;
    for (const Segment& segment : segments_) {
      NovogradStep step = all_;
      step.update = slice(update, segment.first, segment.count);
      step.first_moments = all_.first_moments.slice(segment.first, segment.count);
      step.second_moment = all_.second_moment.slice(2 * (&segment - segments_.data()), 2);
      const auto sums =
          workspace.take<float>(std::min(ceil_div(segment.count, kValuesPerSum), kMostSums));
      step.squares = sums;
      workspace.queue().launch(SumSquares{step.update.gradient, sums}, {sums.size()});
      workspace.launch_items(step, segment.count);
    }
  }

 private:
  std::vector<Segment> segments_;
  NovogradStep all_;
};

}  // namespace

bool all_finite(const Queue& queue, View<const float> values) {
  for (i64 first = 0; first < values.size(); first += kPiece) {
    const std::vector<float> piece = download_piece(queue, values, first);
    if (!std::ranges::all_of(piece, [](float value) { return std::isfinite(value); })) return false;
  }
  return true;
}

std::unique_ptr<Optimizer> make_optimizer(const Config& config, const OptimizerScope& scope,
                                          std::string_view default_kind) {
  if (config.names("otype", "Shampoo")) {
    config.reject("otype", "Shampoo is not implemented; Adam is the usual choice");
  }
  enum class Kind : u8 { adam, sgd, novograd, decay, ema, average, batched, lookahead, composite };
  using enum Kind;
  using Wrapper = WrapperStep::Kind;
  switch (config.choice<Kind>("otype", default_kind,
                              {{"Adam", adam},
                               {"SGD", sgd},
                               {"Novograd", novograd},
                               {"ExponentialDecay", decay},
                               {"EMA", ema},
                               {"Average", average},
                               {"Batched", batched},
                               {"Lookahead", lookahead},
                               {"Composite", composite}})) {
    case sgd: return std::make_unique<Sgd>(config);
    case novograd: return std::make_unique<Novograd>(config, scope);
    case decay: return make_decay(config, scope);
    case ema: return make_wrapper(config, scope, Wrapper::moving_average);
    case average: return make_wrapper(config, scope, Wrapper::window_average);
    case batched: return make_wrapper(config, scope, Wrapper::batch);
    case lookahead: return make_wrapper(config, scope, Wrapper::lookahead);
    case composite: return make_composite(config, scope);
    case adam: break;
  }
  return std::make_unique<Adam>(config, scope);
}

}  // namespace smalt::nn
