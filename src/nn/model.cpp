#include "smalt/model.hpp"

#include <array>
#include <random>
#include <utility>

#include "nn/model_call.hpp"
#include "smalt/error.hpp"

namespace smalt {
namespace {

template <class T>
std::vector<Plain<T>> read(nn::Trainer& trainer, View<T> values) {
  const std::scoped_lock lock(trainer.mutex);
  std::vector<Plain<T>> host(values.size());
  trainer.home.download(host.data(), values.data(), values.size() * i64{sizeof(T)});
  return host;
}

}  // namespace

float PendingLoss::value() const {
  if (!buffer_) return 0;
  const float loss = buffer_->to_host().at(slot_);
  watch_->report();
  return loss;
}

Model::Model(int n_input_dims, int n_output_dims, std::string_view config,
             const ModelOptions& options)
    : Model(std::make_unique<nn::Trainer>(n_input_dims, n_output_dims,
                                          nn::Config::parse_whole(config), options)) {
  trainer_->assign(trainer_->network.initial_parameters(options.seed));
}

Model::Model(std::unique_ptr<nn::Trainer> trainer) : trainer_(std::move(trainer)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

int Model::n_input_dims() const { return trainer_->network.inputs(); }

int Model::n_output_dims() const { return trainer_->network.outputs(); }

i64 Model::n_params() const { return trainer_->parameters.size(); }

Device Model::device() const { return trainer_->home.device(); }

DType Model::precision() const { return trainer_->precision; }

const std::string& Model::config() const { return trainer_->config; }

PendingLoss Model::train_step(const ArrayRef& x, const ArrayRef& y,
                              const std::optional<ArrayRef>& weights) {
  nn::Trainer& trainer = *trainer_;
  nn::check_trains(*trainer.optimizer);  // One that does not can only have come from a file.
  PendingLoss loss;
  bool stalled = false;
  {
    nn::ModelCall call(trainer, {.x = x, .y = y, .weights = weights, .trains = true});
    if (x.matrix.rows == 0) return {};
    const i64 slot = trainer.losses_used++;
    stalled = call.train_step(trainer.losses->view().slice(slot, 1));
    loss = {trainer.losses, slot, trainer.watch};
  }
  // The home queue now follows the step, so an error leaves no work on the caller's arrays.
  if (stalled) trainer.watch->report();
  return loss;
}

std::vector<float> Model::gradients(const ArrayRef& x, const ArrayRef& y,
                                    const std::optional<ArrayRef>& weights) const {
  return nn::ModelCall(*trainer_, {.x = x, .y = y, .weights = weights}).gradients();
}

void Model::inference(const ArrayRef& x, const ArrayRef& out) const {
  nn::ModelCall(*trainer_, {.x = x, .out = out}).forward(trainer_->inference_parameters());
}

void Model::forward(const ArrayRef& x, const ArrayRef& out) const {
  nn::ModelCall(*trainer_, {.x = x, .out = out}).forward(trainer_->parameters);
}

void Model::backward(const ArrayRef& x, const ArrayRef& dy, const std::optional<ArrayRef>& dx) {
  nn::ModelCall(*trainer_, {.x = x, .dy = dy, .dx = dx, .trains = true}).backward();
}

void Model::step(const std::optional<Queue>& queue) {
  nn::check_trains(*trainer_->optimizer);
  const bool stalled = nn::ModelCall(*trainer_, {.queue = queue, .trains = true}).step();
  if (stalled) trainer_->watch->report();
}

float Model::learning_rate() const { return trainer_->controls->learning_rate(); }

void Model::set_learning_rate(double rate) {
  const float checked = nn::checked_learning_rate(rate);
  const std::scoped_lock lock(trainer_->mutex);
  const detail::Indivisible change;
  trainer_->controls->set_learning_rate(checked);
}

std::vector<float> Model::params() const { return read(*trainer_, trainer_->parameters); }

std::vector<float> Model::inference_params() const {
  return read(*trainer_, trainer_->inference_parameters());
}

void Model::set_params(std::span<const float> values) {
  const std::scoped_lock lock(trainer_->mutex);
  const detail::Indivisible change;
  trainer_->assign(values);
}

std::optional<int> Model::max_level() const { return trainer_->controls->max_level(); }

void Model::set_max_level(std::optional<int> levels) {
  nn::checked_max_level(trainer_->network.encoding(), levels);
  const std::scoped_lock lock(trainer_->mutex);
  const detail::Indivisible change;
  trainer_->controls->set_max_level(levels);
}

i64 Model::steps() const { return read(*trainer_, trainer_->status).at(nn::kStepsDone); }

i64 Model::skipped_steps() const { return read(*trainer_, trainer_->status).at(nn::kStepsSkipped); }

Model create_from_config(int n_input_dims, int n_output_dims, std::string_view config,
                         ModelOptions options) {
  std::array<u32, 2> words{};
  std::seed_seq{static_cast<u32>(options.seed)}.generate(words.begin(), words.end());
  options.seed = words.front();
  return {n_input_dims, n_output_dims, config, options};
}

}  // namespace smalt
